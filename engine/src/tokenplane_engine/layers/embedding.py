"""Token embeddings, and the embeddings that a prompt brings with it."""

from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import StepInput, Value
from tokenplane_engine.layers.module import Module

KEEP_TOKEN = "keep_token"
"""The prompt input that is 0 in the rows whose embeddings the prompt gives, and 1 in the others."""
PROMPT_EMBEDDINGS = "prompt_embeddings"


def deepstack_input(index: int) -> str:
    """Return the name of the prompt input that holds one level of a picture's features."""
    return f"deepstack.{index}"


class Embedding(Module):
    """Looks up each token's row in a table."""

    def __init__(self, vocab_size: int, width: int) -> None:
        self.weight = Parameter((vocab_size, width))

    def forward(self, tokens: Value) -> Value:
        return ops.embedding(tokens, self.weight)


class InputEmbedding(Embedding):
    """A model's first layer. Where a prompt gives embeddings, they take the place of its tokens'."""

    def __init__(self, vocab_size: int, width: int, *, scale: float = 1.0) -> None:
        """`scale` multiplies the tokens' rows, and not those that a prompt gives."""
        super().__init__(vocab_size, width)
        self.scale = scale

    def forward(self, tokens: Value) -> Value:
        x = super().forward(tokens) * self.scale
        keep = tokens.recorder.prompt_input(KEEP_TOKEN, x.width)
        given = tokens.recorder.prompt_input(PROMPT_EMBEDDINGS, x.width)
        return x * keep + given


class ExtraEmbedding(Embedding):
    """A table beside the model's first."""

    def __init__(self, rows: int, width: int) -> None:
        self.weight = Parameter((rows, width), is_table=True)


class PositionEmbedding(ExtraEmbedding):
    """Looks up a learnt row for each token's position."""

    def forward(self, tokens: Value) -> Value:
        return ops.embedding(tokens, self.weight, StepInput.POSITION_IDS)


def deepstack_features(index: int, like: Value) -> Value:
    """Return one level of the features of a prompt's pictures. They are zero in every other row."""
    return like.recorder.prompt_input(deepstack_input(index), like.width)
