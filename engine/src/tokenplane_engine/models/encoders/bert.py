"""BERT: learnt positions and token types, and a LayerNorm after each residual add."""

import re
from typing import ClassVar, Literal

from tokenplane import checks
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import StepInput, Value
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.layers.norms import LayerNorm
from tokenplane_engine.models.config import ModelConfig, activation_named
from tokenplane_engine.models.validation import Count, Epsilon, LayerCount, Positions, Size
from tokenplane_engine.text.tokenizer_classes import AutoRule


class BertConfig(ModelConfig, frozen=True):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    max_position_embeddings: Positions = 512
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Size = 2
    pad_token_id: Count | None = 0
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class Table(Module):
    """Looks up a row for one kind of id."""

    def __init__(self, rows: int, width: int, ids: StepInput) -> None:
        self.weight = Parameter((rows, width), is_table=True, quantize=ids is StepInput.TOKENS)
        self.ids = ids

    def forward(self, tokens: Value) -> Value:
        return ops.embedding(tokens, self.weight, self.ids)


class Embeddings(Module):
    def __init__(self, config: BertConfig) -> None:
        width = config.hidden_size
        self.word_embeddings = Table(config.vocab_size, width, StepInput.TOKENS)
        self.token_type_embeddings = Table(config.type_vocab_size, width, StepInput.TOKEN_TYPES)
        self.position_embeddings = Table(config.max_position_embeddings, width, StepInput.POSITION_IDS)
        self.LayerNorm = LayerNorm(width, config.layer_norm_eps)

    def forward(self, tokens: Value) -> Value:
        x = self.word_embeddings(tokens) + self.token_type_embeddings(tokens)
        return self.LayerNorm(x + self.position_embeddings(tokens))


class SelfAttention(Module):
    def __init__(self, config: BertConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        checks.require(width % heads == 0, f"num_attention_heads {heads} must divide hidden_size {width}")
        self.head_size = width // heads
        self.query = Linear(width, width, bias=True)
        self.key = Linear(width, width, bias=True)
        self.value = Linear(width, width, bias=True)

    def forward(self, x: Value) -> Value:
        return ops.packed_attention(self.query(x), self.key(x), self.value(x), self.head_size)


class Output(Module):
    """Projects a block's result, adds the block's input, and normalises the sum."""

    def __init__(self, inputs: int, config: BertConfig) -> None:
        self.dense = Linear(inputs, config.hidden_size, bias=True)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, result: Value, x: Value) -> Value:
        return self.LayerNorm(self.dense(result) + x)


class Group(Module):
    """Only gives its members the names that they have in checkpoints."""

    def __init__(self, /, **members: Module) -> None:
        vars(self).update(members)

    def __getitem__(self, name: str) -> Module:
        member: Module = vars(self)[name]
        return member


class BertLayer(Module):
    def __init__(self, config: BertConfig) -> None:
        self.activation = activation_named("hidden_act", config.hidden_act)
        self.attention = Group(self=SelfAttention(config), output=Output(config.hidden_size, config))
        self.intermediate = Group(dense=Linear(config.hidden_size, config.intermediate_size, bias=True))
        self.output = Output(config.intermediate_size, config)

    def forward(self, x: Value) -> Value:
        h = self.attention["output"](self.attention["self"](x), x)
        return self.output(ops.activation(self.activation, self.intermediate["dense"](h)), h)


class Bert(Module):
    """Its `forward` gives each token's hidden state, or with `scores` the logit that the token would give."""

    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    config_class: ClassVar[type[BertConfig]] = BertConfig
    tokenizer_rule: ClassVar[AutoRule] = AutoRule(default_class="BertTokenizer")
    prefix: ClassVar[str] = "bert."
    """What the encoder's tensors start with in a checkpoint that has a head."""

    def __init__(self, config: BertConfig, *, scores: bool) -> None:
        self.config = config
        self.scores = scores
        self.embeddings = Embeddings(config)
        self.encoder = Group(layer=DecoderLayers(BertLayer(config) for _ in range(config.num_hidden_layers)))
        if scores:
            self.make_head(config.hidden_size)

    @property
    def padding_id(self) -> int | None:
        """The id from which positions count, in a family that numbers them so."""
        return None

    def our_name(self, stored: str) -> str:
        """Return our name for a checkpoint's tensor. The oldest checkpoints have TensorFlow's names for a norm's."""
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", stored.removeprefix(self.prefix))
        return re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)

    def make_head(self, width: int) -> None:
        self.pooler = Group(dense=Linear(width, width, bias=True, quantize=False))
        self.classifier: Module = Linear(width, 1, bias=True, quantize=False)

    def head(self, hidden: Value) -> Value:
        return self.classifier(ops.tanh(self.pooler["dense"](hidden)))

    def forward(self, tokens: Value) -> Value:
        hidden = self.encoder["layer"](self.embeddings(tokens))
        return self.head(hidden) if self.scores else hidden
