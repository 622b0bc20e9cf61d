"""What trainers and runners ask of a decoder."""

from runner.graph import Fetch, Part
from runner.vocabulary import Vocabulary


class BaseDecoder(Part):
    """A part that can be trained.

    Args:
        edges: Its inputs, whose values `forward` gets under the same keywords.

    Attributes:
        cost: Gives the `Loss` that training minimises.
    """

    kind_description = "a decoder"
    cost: Fetch


class TextDecoder(BaseDecoder):
    """A decoder whose outputs are tokens of a vocabulary.

    Attributes:
        vocabulary: The tokens.
        decoded: Gives the ids [batch, time] of the output, padded with PAD.
        train_loss: Gives the `Loss` of the reference, without smoothing.
        runtime_loss: The same when the decoder reads its own output; may be `train_loss`.
        xents: Gives the cross-entropy [batch, time] of each reference token, and their mask.
        allows_empty: Whether a beam may answer an input with no token. Training turns it off if
            no training target is empty, and it is stored with the weights.
    """

    kind_description = "a decoder that outputs tokens"
    vocabulary: Vocabulary
    decoded: Fetch
    train_loss: Fetch
    runtime_loss: Fetch
    xents: Fetch | None = None
    allows_empty: bool = True
