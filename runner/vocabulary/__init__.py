"""Vocabularies: tokens to ids and back."""

from runner.vocabulary._counting import characters, from_dataset, labels
from runner.vocabulary._lists import from_bpe, from_nematus_json, from_t2t_vocabulary
from runner.vocabulary._saved import load
from runner.vocabulary._subwords import from_sentencepiece, sentencepiece
from runner.vocabulary._vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from runner.vocabulary._word2vec import Word2Vec, get_word2vec_initializer, word2vec_vocabulary
from runner.vocabulary._wordlist import from_wordlist

__all__ = [
    "END",
    "PAD",
    "START",
    "UNKNOWN",
    "Vocabulary",
    "Word2Vec",
    "characters",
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
