"""Neural Monkey's dotted names and argument spellings, each with today's.

Names are written without the package's prefix. The tables are plain data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from runner.arguments import Range

# Old modules, and the names in each that their package now exports.
_FLATTENED = {
    "attention.combination": "FlatMultiAttention HierarchicalMultiAttention",
    "attention.coverage": "CoverageAttention",
    "attention.feed_forward": "Attention",
    "attention.scaled_dot_product": "MultiHeadAttention ScaledDotProdAttention",
    "attention.stateful_context": "StatefulContext",
    "decoders.beam_search_decoder": "BeamSearchDecoder",
    "decoders.classifier": "Classifier",
    "decoders.ctc_decoder": "CTCDecoder",
    "decoders.decoder": "Decoder",
    "decoders.encoder_projection": "concat_encoder_projection empty_initial_state "
    "linear_encoder_projection nematus_projection",
    "decoders.output_projection": "maxout_output mlp_output nematus_output nonlinear_output",
    "decoders.sequence_labeler": "EmbeddingsLabeler SequenceLabeler",
    "decoders.sequence_regressor": "SequenceRegressor",
    "decoders.transformer": "TransformerDecoder",
    "decoders.word_alignment_decoder": "WordAlignmentDecoder",
    "encoders.attentive": "AttentiveEncoder",
    "encoders.cnn_encoder": "CNNEncoder CNNTemporalView",
    "encoders.imagenet_encoder": "ImageNet",
    "encoders.numpy_stateful_filler": "SpatialFiller StatefulFiller TemporalFiller",
    "encoders.pooling": "SequenceAveragePooling SequenceMaxPooling",
    "encoders.recurrent": "FactoredEncoder RecurrentEncoder SentenceEncoder",
    "encoders.sentence_cnn_encoder": "SentenceCNNEncoder",
    "encoders.sequence_cnn_encoder": "SequenceCNNEncoder",
    "encoders.transformer": "TransformerEncoder",
    "evaluators.accuracy": "Accuracy AccuracyEvaluator AccuracySeqLevel AccuracySeqLevelEvaluator",
    "evaluators.average": "AverageEvaluator",
    "evaluators.bleu": "BLEU BLEU1 BLEU4 BLEUEvaluator",
    "evaluators.chrf": "ChrF3 ChrFEvaluator",
    "evaluators.edit_distance": "EditDistance EditDistanceEvaluator",
    "evaluators.f1_bio": "BIOF1Score F1Evaluator",
    "evaluators.gleu": "GLEUEvaluator",
    "evaluators.mse": "MSE MeanSquaredErrorEvaluator PairwiseMSE PairwiseMeanSquaredErrorEvaluator",
    "evaluators.perplexity": "PerplexityEvaluator",
    "evaluators.rouge": "ROUGE_1 ROUGE_2 ROUGE_L RougeEvaluator",
    "evaluators.sacrebleu": "SacreBLEU SacreBLEUEvaluator",
    "evaluators.ter": "TER TEREvaluator",
    "evaluators.wer": "WER WEREvaluator",
    "processors.alignment": "WordAlignmentPreprocessor",
    "processors.bpe": "BPEPostprocessor BPEPreprocessor",
    "processors.german": "GermanPostprocessor GermanPreprocessor",
    "processors.helpers": "pipeline postprocess_char_based preprocess_add_noise "
    "preprocess_char_based untruecase",
    "processors.speech": "SpeechFeaturesPreprocessor",
    "processors.wordpiece": "WordpiecePreprocessor",
    "readers.audio_reader": "audio_reader",
    "readers.image_reader": "image_reader imagenet_reader",
    "readers.numpy_reader": "from_file_list single_tensor",
    "readers.plain_text_reader": "T2TReader UtfPlainTextReader column_separated_reader csv_reader "
    "string_reader t2t_tokenized_text_reader tokenized_text_reader tsv_reader",
    "readers.string_vector_reader": "FloatVectorReader IntVectorReader get_string_vector_reader",
    "runners.beamsearch_runner": "BeamSearchRunner beam_search_runner_range",
    "runners.ctc_debug_runner": "CTCDebugRunner",
    "runners.label_runner": "LabelRunner",
    "runners.logits_runner": "LogitsRunner",
    "runners.perplexity_runner": "PerplexityRunner",
    "runners.plain_runner": "PlainRunner",
    "runners.regression_runner": "RegressionRunner",
    "runners.runner": "GreedyRunner",
    "runners.tensor_runner": "RepresentationRunner TensorRunner",
    "runners.word_alignment_runner": "WordAlignmentRunner",
    "runners.xent_runner": "XentRunner",
    "trainers.cross_entropy_trainer": "CostObjective CrossEntropyTrainer",
    "trainers.delayed_update_trainer": "DelayedUpdateTrainer",
    "trainers.generic_trainer": "GenericTrainer",
    "trainers.multitask_trainer": "MultitaskTrainer",
    "trainers.objective": "CostObjective",
    "trainers.rl_trainer": "ReinforceObjective",
    "trainers.self_critical_objective": "SelfCriticalObjective sentence_bleu sentence_gleu",
    "writers.auto": "AutoWriter auto_writer",
    "writers.numpy_writer": "numpy_array_writer numpy_dict_writer",
    "writers.plain_text_writer": "T2TWriter UtfPlainTextWriter t2t_tokenized_text_writer "
    "text_writer tokenized_text_writer",
}

_INITIALIZERS = (
    "constant glorot_normal glorot_uniform ones orthogonal random_normal random_uniform "
    "truncated_normal zeros"
)

OLD_NAMES: dict[str, str] = {
    **{
        f"{module}.{name}": f"{module.partition('.')[0]}.{name}"
        for module, names in _FLATTENED.items()
        for name in names.split()
    },
    "encoders.facebook_conv.SentenceEncoder": "encoders.ConvolutionalEncoder",
    **{
        spelling: f"compat.tensorflow.{name}_initializer"
        for name in _INITIALIZERS.split()
        for spelling in (f"tf.{name}_initializer", f"tf.initializers.{name}")
    },
    "functions.inverse_sigmoid_decay": "compat.tensorflow.inverse_sigmoid_decay",
    "config.utils.dataset_from_files": "compat.legacy_data.dataset_from_files",
    "dataset.dataset_from_files": "compat.legacy_data.dataset_from_files",
    "dataset.from_files": "compat.legacy_data.load_dataset_from_files",
    "dataset.load_dataset_from_files": "compat.legacy_data.load_dataset_from_files",
    "dataset_from_files": "compat.legacy_data.dataset_from_files",
    "processors.editops.Postprocess": "processors.EditsPostprocessor",
    "processors.editops.Preprocess": "processors.EditsPreprocessor",
    "processors.wordpiece.WordpiecePostprocessor": "processors.postprocess_wordpieces",
    "processors.wordpiece.get_wordpiece_preprocessor": "processors.WordpiecePreprocessor",
    "processors.wordpiece.wordpiece_decode_batch": "processors.postprocess_wordpieces",
    "util.word2vec.Word2Vec": "vocabulary.Word2Vec",
    "util.word2vec.get_word2vec_initializer": "vocabulary.get_word2vec_initializer",
    "util.word2vec.word2vec_vocabulary": "vocabulary.word2vec_vocabulary",
    "functions.noam_decay": "compat.tensorflow.noam_decay",
    "functions.piecewise_function": "compat.tensorflow.piecewise_function",
    "model.gradient_blocking.SpatialStatefulView": "encoders.BlockedGradientMap",
    "model.gradient_blocking.StatefulView": "encoders.BlockedGradientVector",
    "model.gradient_blocking.TemporalStatefulView": "encoders.BlockedGradientSequence",
    "model.gradient_reversal.SpatialStatefulView": "encoders.ReversedGradientMap",
    "model.gradient_reversal.StatefulView": "encoders.ReversedGradientVector",
    "model.gradient_reversal.TemporalStatefulView": "encoders.ReversedGradientSequence",
    "model.sequence.EmbeddedFactorSequence": "encoders.EmbeddedFactorSequence",
    "model.sequence.EmbeddedSequence": "encoders.EmbeddedSequence",
    "model.sequence_split.SequenceSplitter": "encoders.SequenceSplitter",
    "tf.contrib.layers.xavier_initializer": "compat.tensorflow.xavier_initializer",
    "tf.contrib.opt.LazyAdamOptimizer": "compat.tensorflow.adam",
    "tf.float32": "compat.tensorflow.float32",
    "tf.identity": "compat.tensorflow.identity",
    "tf.nn.elu": "compat.tensorflow.elu",
    "tf.nn.leaky_relu": "compat.tensorflow.leaky_relu",
    "tf.nn.relu": "compat.tensorflow.relu",
    "tf.nn.relu6": "compat.tensorflow.relu6",
    "tf.nn.selu": "compat.tensorflow.selu",
    "tf.nn.sigmoid": "compat.tensorflow.sigmoid",
    "tf.nn.softplus": "compat.tensorflow.softplus",
    "tf.nn.softsign": "compat.tensorflow.softsign",
    "tf.nn.swish": "compat.tensorflow.swish",
    "tf.nn.tanh": "compat.tensorflow.tanh",
    "tf.sigmoid": "compat.tensorflow.sigmoid",
    "tf.tanh": "compat.tensorflow.tanh",
    "tf.train.AdadeltaOptimizer": "compat.tensorflow.adadelta",
    "tf.train.AdagradOptimizer": "compat.tensorflow.adagrad",
    "tf.train.AdamOptimizer": "compat.tensorflow.adam",
    "tf.train.GradientDescentOptimizer": "compat.tensorflow.gradient_descent",
    "tf.train.MomentumOptimizer": "compat.tensorflow.momentum",
    "tf.train.RMSPropOptimizer": "compat.tensorflow.rms_prop",
    "tf.train.get_global_step": "compat.tensorflow.GlobalStep",
    "tf.train.get_or_create_global_step": "compat.tensorflow.GlobalStep",
    "tf_manager.TensorFlowManager": "compat.manager.TensorFlowManager",
    "trainers.cross_entropy_trainer.xent_objective": "trainers.CostObjective",
    "trainers.rl_trainer.rl_objective": "trainers.ReinforceObjective",
}

# Names that are known and not offered, each with what to use in its place.
REFUSED_NAMES: dict[str, str] = {
    **dict.fromkeys(
        ["evaluators.BeerWrapper", "evaluators.beer.BeerWrapper"],
        "use evaluators.ChrF3, or call BEER from a subclass of evaluators.Evaluator",
    ),
    **dict.fromkeys(
        ["evaluators.MultEvalWrapper", "evaluators.multeval.MultEvalWrapper"],
        "use evaluators.BLEU or evaluators.TER; for METEOR, subclass evaluators.Evaluator",
    ),
    "evaluators.bleu_ref.BLEUReferenceImplWrapper": "use evaluators.BLEU or evaluators.SacreBLEU",
}

# Old names of variables in `initializers`, each with its parameter's path.
OLD_PARAMETERS: dict[str, str] = {
    **{f"embedding_matrix_{factor}": f"embeddings.{factor}.weight" for factor in range(32)},
    "word_embeddings": "embeddings.weight",
    "state_to_word_W": "output.weight",
    "state_to_word_b": "output.bias",
    "Attention/attn_query_projection": "query.weight",
    "attn_key_projection": "key.weight",
    "attn_similarity_v": "energy.weight",
}

_KeepProbability = Annotated[float, Range(above=0, at_most=1)]


@dataclass(frozen=True)
class OldArgument:
    """An old argument's new name, and how to convert its value."""

    new_name: str
    # What the old value must be. None: the same as the new one.
    annotation: Any = None
    convert: Callable[[Any], Any] = lambda value: value


def _drop_probability(keep: float | list[float]) -> float | list[float]:
    return [1.0 - item for item in keep] if isinstance(keep, list) else 1.0 - keep


OLD_ARGUMENTS = {
    "dropout_keep_prob": OldArgument("dropout", _KeepProbability, _drop_probability),
    "attention_dropout_keep_prob": OldArgument(
        "attention_dropout", _KeepProbability | list[_KeepProbability], _drop_probability
    ),
    "self_attention_dropout_keep_prob": OldArgument(
        "self_attention_dropout", _KeepProbability, _drop_probability
    ),
    "supress_unk": OldArgument("suppress_unk"),
}
