"""What the model families share: the tensors of their usual blocks, and the layers that emit them."""

from collections.abc import Mapping, Sequence

from tokenplane import Array, Buffer
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Rows, Weight
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.ops import Ops, Projection
from tokenplane_engine.weights.split_matrix import Matrix

FINAL_HIDDEN = "final_hidden"
FINAL_TAP = -1
"""Among a decoder's taps, the final hidden state, after its norm."""

TensorShapes = dict[str, tuple[int, ...]]
Pairs = Sequence[tuple[Buffer, Buffer]]
"""Each attention layer's keys and values, or each recurrent layer's conv state and recurrent state."""


def layer_input(layer: int) -> str:
    """The name under which a layer's input is exposed."""
    return f"layer_input.{layer}"


def linear_shapes(module: str, outputs: int, inputs: int, bias: bool = False) -> TensorShapes:
    return {f"{module}.weight": (outputs, inputs)} | ({f"{module}.bias": (outputs,)} if bias else {})


def attention_shapes(config: ModelConfig, module: str, *, gated: bool = False) -> TensorShapes:
    hidden, queries, keys = config.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
    return (
        linear_shapes(f"{module}.q_proj", queries * (1 + gated), hidden, config.qkv_bias)
        | linear_shapes(f"{module}.k_proj", keys, hidden, config.qkv_bias)
        | linear_shapes(f"{module}.v_proj", keys, hidden, config.qkv_bias)
        | linear_shapes(f"{module}.o_proj", hidden, queries, config.output_bias)
        | {f"{module}.{name}.weight": (config.head_size,) for name in ("q_norm", "k_norm") if config.qk_norm}
    )


def mlp_shapes(config: ModelConfig, module: str, *, gated: bool = True) -> TensorShapes:
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    return (
        (linear_shapes(f"{module}.gate_proj", inner, hidden, bias) if gated else {})
        | linear_shapes(f"{module}.up_proj", inner, hidden, bias)
        | linear_shapes(f"{module}.down_proj", hidden, inner, bias)
    )


class Decoder:
    """A family says what tensors each kind of layer has, and writes `forward`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Matrix],
        rotary: tuple[Buffer, Buffer] | None,
        *,
        vocab_map: Array | None = None,
        states: Pairs = (),
        taps: Sequence[int] = (),
    ) -> None:
        """It exposes the input of each layer in `taps`. The number of layers stands for the last one's output."""
        self.config = config
        self.weights = weights
        self._constants = {name: weight for name, weight in weights.items() if isinstance(weight, Buffer)}
        """For the norms' scales and the biases, which are never split."""
        self.vocab_map = vocab_map
        self._rotary = rotary
        self._states = states
        self._taps = taps

    @staticmethod
    def layer_shapes(config: ModelConfig, kind: str) -> TensorShapes:
        raise NotImplementedError

    @staticmethod
    def splits(config: ModelConfig) -> dict[str, dict[str, Rows]]:
        """The projections whose outputs go separate ways: by a layer's name for one, the rows of each part."""
        return {}

    @staticmethod
    def adjust(name: str, tensor: Weight) -> Weight:
        """One of the checkpoint's tensors, as the kernels take it."""
        return tensor.mapped(lambda data: data[:, 0], tensor.shape[::2]) if name.endswith("conv1d.weight") else tensor

    def forward(self, ops: Ops, caches: Pairs) -> Buffer:
        """Emit one step, and return its logits."""
        raise NotImplementedError

    @classmethod
    def tensor_shapes(cls, config: ModelConfig) -> TensorShapes:
        """The tensors that a checkpoint must hold."""
        layers = {kind: cls.layer_shapes(config, kind) for kind in set(config.kinds)}
        return {
            EMBEDDING: (config.vocab_size, config.hidden_size),
            **{
                f"model.layers.{index}.{name}": shape
                for index, kind in enumerate(config.kinds)
                for name, shape in layers[kind].items()
            },
            "model.norm.weight": (config.hidden_size,),
            HEAD: (config.logits_size, config.hidden_size),
        }

    @classmethod
    def parts(cls, config: ModelConfig) -> dict[str, dict[str, Rows | None]]:
        """For each projection in a layer of the checkpoint, those that run in its place. None: all its rows."""
        splits, found = cls.splits(config), dict[str, dict[str, Rows | None]]()
        for name, shape in cls.tensor_shapes(config).items():
            if len(shape) == 2 and name not in (EMBEDDING, HEAD):
                module = name.removesuffix(".weight")
                split = splits.get(module.split(".", 3)[-1])
                found[module] = {f"{module}.{part}": rows for part, rows in split.items()} if split else {module: None}
        return found

    @classmethod
    def arrange(cls, config: ModelConfig, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """The checkpoint's tensors, under the names and in the forms that `forward` uses."""
        parts, arranged = cls.parts(config), {}
        for name, tensor in tensors.items():
            module, _, role = name.rpartition(".")
            for part, rows in parts.get(module, {module: None}).items():
                arranged[f"{part}.{role}"] = cls.adjust(name, tensor) if rows is None else tensor.rows(rows)
        return arranged

    def _norm(self, ops: Ops, name: str, hidden: Buffer, update: Buffer | None, module: str) -> Buffer:
        """Adds the last block's `update` to `hidden`, and returns the norm of the sum."""
        scale, eps = self._constants[f"{module}.weight"], self.config.norm_eps
        return ops.norm(name, hidden, scale, eps) if update is None else ops.add_norm(name, hidden, update, scale, eps)

    def _project(self, ops: Ops, x: Buffer, module: str, *names: str) -> list[Buffer]:
        weights, biases = self.weights, self._constants
        return ops.project(
            x, *(Projection(n, weights[f"{module}.{n}.weight"], biases.get(f"{module}.{n}.bias")) for n in names)
        )

    def _attend(
        self, ops: Ops, qkv: list[Buffer], module: str, cache: tuple[Buffer, Buffer], window: int | None = None
    ) -> Buffer:
        for name, x in zip(("q_norm", "k_norm"), qkv, strict=False) if self.config.qk_norm else ():
            ops.norm_heads(name, x, self._constants[f"{module}.{name}.weight"], self.config.norm_eps)
        return ops.attend(qkv, self._rotary, cache, window)

    def _gated_mlp(self, ops: Ops, x: Buffer, module: str) -> Buffer:
        gate, up = self._project(ops, x, module, "gate_proj", "up_proj")
        return self._project(ops, ops.gate(self.config.activation, gate, up), module, "down_proj")[0]

    def _logits(self, ops: Ops, hidden: Buffer, update: Buffer | None) -> Buffer:
        ops.scope = ""
        x = self._norm(ops, "final_norm", hidden, update, "model.norm")
        if FINAL_TAP in self._taps:
            ops.expose(FINAL_HIDDEN, x)
        return ops.project(x, Projection("logits", self.weights[HEAD]))[0]
