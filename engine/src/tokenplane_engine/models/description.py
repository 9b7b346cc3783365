"""What the engine knows of a model. All of it comes from the graph that the model's `forward` recorded."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import attrs

from tokenplane import PluginError, TokenplaneError, UnsupportedError, kernels
from tokenplane_engine.caches.specs import KVCacheSpec, StateSpec
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD
from tokenplane_engine.engine_format import is_format_1
from tokenplane_engine.files import Folder, read_json
from tokenplane_engine.graph.ops import CacheOperand
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import FINAL_HIDDEN, LOGITS, Graph, Node, Recorder, StepInput, layer_input
from tokenplane_engine.layers.embedding import deepstack_input
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.rope import Rope, RotaryTable
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.registry import select_family
from tokenplane_engine.models.validation import validate


class Projection(NamedTuple):
    """A matrix product that an adapter may change."""

    module: str
    """The checkpoint's name for the module."""
    weight: Parameter
    """All of that module's matrix, or some of its rows."""


@attrs.frozen(kw_only=True, eq=False)
class DecoderDescription:
    """A network that runs in the engine's steps, and has a cache: a model, or a drafter."""

    graph: Graph
    vocab_size: int
    hidden_size: int
    kv_fits_float16: bool | None = None
    """Whether float16 can hold its keys and values, if that is known without reading its weights."""

    @property
    def logits_size(self) -> int:
        return self.graph.outputs[LOGITS].width

    @cached_property
    def kv_caches(self) -> list[KVCacheSpec]:
        """One for each attention layer."""
        return list(dict.fromkeys(operand.spec for operand in self.graph.operands(CacheOperand)))

    @cached_property
    def states(self) -> list[StateSpec]:
        return list(self.graph.operands(StateSpec))

    @property
    def state_bytes(self) -> int:
        """The recurrent state of one sequence, in all layers."""
        return sum(state.nbytes for state in self.states)

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(table.rope for table in self.graph.operands(RotaryTable)))

    @property
    def rotary_size(self) -> int:
        """The most columns of a head that any layer rotates."""
        return max((rope.size for rope in self.ropes), default=0)

    @property
    def rotary_columns(self) -> int:
        """The columns of all its cos and sin tables together, for one position."""
        return sum(rope.size for rope in self.ropes) * (2 if self.short_context else 1)

    @cached_property
    def short_context(self) -> int | None:
        """The length past which a sequence takes other rotations at all its positions, if there is one."""
        return min(
            (int(rope.scaling.original_length) for rope in self.ropes if rope.scaling and rope.long), default=None
        )

    @cached_property
    def learnt_positions(self) -> int | None:
        """The rows of its table of positions, if it has one."""
        tables = [node.operands for node in self.graph.nodes if node.operands.get("ids") is StepInput.POSITION_IDS]
        return min((operands["table"].shape[0] for operands in tables), default=None)

    @property
    def has_position_axes(self) -> bool:
        """Whether a prompt may give positions in time, height and width."""
        return any(rope.sections for rope in self.ropes)

    @cached_property
    def deepstack(self) -> int:
        """How many levels of a picture's features it takes."""
        levels = 0
        while deepstack_input(levels) in self.graph.prompt_inputs:
            levels += 1
        return levels


@attrs.frozen(kw_only=True, eq=False)
class ModelDescription(DecoderDescription):
    """A language model whose configuration has been checked. It holds no weights."""

    model_type: str
    network: CausalLM
    tensor_shapes: Mapping[str, tuple[int, ...]]
    """The tensors that its checkpoint must hold."""
    max_length: int
    reduced_vocab_size: int | None
    tied_embeddings: bool

    @cached_property
    def layer_kinds(self) -> list[str]:
        """For each layer: "attention", "recurrent" or "mlp"."""
        kinds: dict[str, str] = {}
        for node in self.graph.nodes:
            if node.kernel is kernels.PagedAttention:
                kinds[node.scope] = "attention"
            elif issubclass(node.kernel, kernels.StateKernel):
                kinds[node.scope] = "recurrent"
            elif node.scope:
                kinds.setdefault(node.scope, "mlp")
        return list(kinds.values())

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @cached_property
    def projections(self) -> list[Projection]:
        """The matrix products of the layers, in the order of the checkpoint's tensors."""
        linears = [linear for linear in self.network.find(Linear).values() if linear.takes_adapters]
        order = {linear.weight.name: index for index, linear in enumerate(linears)}
        weights = [node.operands["weight"] for node in self.graph.nodes if node.kernel is kernels.Linear]
        weights = [weight for weight in weights if (weight.source or weight).name in order]
        weights.sort(key=lambda weight: order[(weight.source or weight).name])
        return [Projection((weight.source or weight).module, weight) for weight in weights if weight.name != HEAD]

    @cached_property
    def layer_parameters(self) -> int:
        """The weights that each token is multiplied by, without the LM head's. Of experts, only the chosen count."""
        sizes = {name: math.prod(shape) for name, shape in self.tensor_shapes.items() if name not in (EMBEDDING, HEAD)}
        for node in self.graph.nodes:
            if node.kernel is kernels.Embedding:
                sizes.pop(node.operands["table"].name, None)
            elif node.kernel is kernels.Experts:
                for matrix in expert_matrices(node):
                    whole = matrix.source or matrix
                    sizes[whole.name] = int(math.prod(whole.shape) * chosen_share(node))
        return sum(sizes.values())

    @property
    def active_parameters(self) -> int:
        """The weights that one token uses, as model cards count them: with the embedding and the LM head."""
        head = 0 if self.tied_embeddings else math.prod(self.tensor_shapes[HEAD])
        return self.layer_parameters + math.prod(self.tensor_shapes[EMBEDDING]) + head


def expert_matrices(node: Node) -> list[Parameter]:
    """Return the stacked matrices of an `Experts` node."""
    return [node.operands[name] for name in ("gate", "up", "down") if node.operands[name] is not None]


def chosen_share(node: Node) -> Fraction:
    """Return the share of a layer's experts that one token chooses, given an `Experts` node of that layer."""
    return Fraction(node.operands["top_k"], node.operands["logits"].width)


def describe_model(raw: Mapping[str, Any]) -> ModelDescription:
    """Check the content of a `config.json`, build its family's network, and record that network's graph."""
    family, keys = select_family(raw)
    config = validate(keys, family.config_class, skip_invalid=is_format_1(raw))
    network = family(config)
    tensor_shapes = network.name_parameters()

    recorder = Recorder()
    graph = recorder.finish({LOGITS: network(recorder.tokens())})
    _check_family(family, graph)
    head = next(node for node in graph.nodes if node.operands.get("weight") is network.lm_head.weight)
    return ModelDescription(
        graph=attrs.evolve(graph, marks={**graph.marks, FINAL_HIDDEN: head.operands["x"]}),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        model_type=keys["model_type"],
        network=network,
        tensor_shapes=tensor_shapes,
        max_length=config.max_length,
        reduced_vocab_size=config.reduced_vocab_size or None,
        tied_embeddings=bool(config.tie_word_embeddings),
    )


def _check_family(family: type[CausalLM], graph: Graph) -> None:
    """Refuse a family whose `forward` lacks a part that the engine relies on."""
    used = {parameter.name for parameter in graph.operands(Parameter)}
    for name, attribute in ((EMBEDDING, "embed_tokens"), (HEAD, "lm_head")):
        if name not in used:
            raise PluginError(f"{family.__name__}.forward must use a layer that is named {attribute}")
    if layer_input(0) not in graph.marks:
        raise PluginError(f"{family.__name__}.forward must run its layers through DecoderLayers")
    if not any(graph.operands(CacheOperand)):
        raise UnsupportedError(f"{family.__name__} has no attention layer, which is not supported")


def read_description(folder: Folder, **overrides: Any) -> ModelDescription:
    """Describe the model whose `config.json` is in `folder`. `overrides` replace keys of that file."""
    path = folder / "config.json"
    raw = read_json(path)
    try:
        return describe_model(raw | overrides)
    except TokenplaneError as error:
        raise type(error)(f"{path}: {error}") from None
