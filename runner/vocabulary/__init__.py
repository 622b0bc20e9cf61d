"""Vocabularies: tokens to ids and back."""

from runner.vocabulary._columns import NUMBER_HINT, Columns, categories_of, columns, not_a_number
from runner.vocabulary._counting import characters, from_dataset, labels
from runner.vocabulary._files import (
    Word2Vec,
    from_bpe,
    from_nematus_json,
    from_t2t_vocabulary,
    from_wordlist,
    get_word2vec_initializer,
    load,
    load_earlier_labels,
    word2vec_vocabulary,
)
from runner.vocabulary._subwords import Subwords, from_sentencepiece, sentencepiece
from runner.vocabulary._vocabulary import (
    END,
    IGNORED,
    PAD,
    SPECIAL_TOKENS,
    START,
    UNKNOWN,
    FirstTokenLabels,
    Labels,
    SpecialIds,
    Vocabulary,
    as_tokens,
    label_key,
    whole_label,
)

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "END",
    "PAD",
    "START",
    "UNKNOWN",
    "Vocabulary",
    "Word2Vec",
    "characters",
    "columns",
    "from_bpe",
    "from_dataset",
    "from_nematus_json",
    "from_sentencepiece",
    "from_t2t_vocabulary",
    "from_wordlist",
    "get_word2vec_initializer",
    "labels",
    "load",
    "sentencepiece",
    "word2vec_vocabulary",
]
