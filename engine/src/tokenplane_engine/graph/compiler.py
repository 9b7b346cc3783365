"""Turns a recorded graph into the kernels of one step."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from tokenplane import Buffer, kernels
from tokenplane_engine.graph import passes
from tokenplane_engine.graph.allocation import ActivationBuffer, assign_buffers
from tokenplane_engine.graph.fusion import Launch, bring_together, fuse, make_fused
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Graph, Node, StepInput, Value
from tokenplane_engine.graph.splitting import expand_split_matrices
from tokenplane_engine.weights.split_matrix import Matrix

_ROUTING_FIELDS = tuple(attrs.fields_dict(kernels.Routing))


class Labels(enum.Enum):
    """What a kernel's label says beside its name."""

    PLAIN = enum.auto()
    LAYERS = enum.auto()
    SHAPES = enum.auto()
    """The layer, and the shape of the kernel's weight or else of its rows."""


class StepKind(NamedTuple):
    """The properties of a step, other than its sizes, that change which kernels it has."""

    trimmed: bool = False
    """Whether only some rows give outputs."""
    has_prompt_inputs: bool = False
    rotary_is_cache_position: bool = True


class Activations(Protocol):
    def activation(self, name: str, rows: int, width: int, *, persistent: bool, sharded: bool) -> Buffer: ...


Binder = Callable[[Any, bool], Any]
"""Given an operand and whether its node is trimmed, returns what the kernel takes in its place."""


@attrs.frozen(kw_only=True)
class CompiledStep:
    kernels: list[kernels.Kernel]
    buffers: Mapping[str, Buffer]
    """The graph's inputs, outputs and taps, by name."""
    marks: Mapping[str, Buffer]
    """The buffers that the marked values pass through. Later kernels may overwrite them."""


class Compiler:
    """Compiles one graph for steps of any shape. The passes run once for each kind of step."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Matrix],
        *,
        taps: Sequence[str] = (),
        adapted: passes.Adapted | None = None,
        labels: Labels = Labels.LAYERS,
    ) -> None:
        """To measure memory, `weights` may be empty. Then no matrix counts as split."""
        self._graph = graph
        self.weights = weights
        self._taps = taps
        self.adapted = adapted
        self._labels = labels
        self._plans: dict[StepKind, tuple[Graph, list[Launch]]] = {}

    def compile(self, kind: StepKind, rows: int, outputs: int, store: Activations, bind: Binder) -> CompiledStep:
        """Make the kernels of a step of `rows`, of which `outputs` give outputs."""
        if kind not in self._plans:
            self._plans[kind] = self._run_passes(kind)
        graph, launches = self._plans[kind]
        assigned = assign_buffers(launches, graph.host_values, rows, outputs)
        allocated = {
            one: store.activation(one.name, one.rows, one.width, persistent=one.persistent, sharded=one.sharded)
            for one in dict.fromkeys(assigned.values())
        }
        buffers = {value: allocated[one] for value, one in assigned.items()}
        named = {**graph.inputs, **graph.prompt_inputs, **graph.outputs, **graph.taps}
        return CompiledStep(
            kernels=[self._launch(launch, buffers, bind) for launch in launches],
            buffers={name: buffers[value] for name, value in named.items()},
            marks={name: buffers[value] for name, value in graph.marks.items()},
        )

    def activation_buffers(self, rows: int, outputs: int) -> set[ActivationBuffer]:
        """Return the buffers that a prefill needs, with a prompt's embeddings. None is allocated."""
        graph, launches = self._run_passes(StepKind(trimmed=True, has_prompt_inputs=True))
        return set(assign_buffers(launches, graph.host_values, rows, outputs).values())

    def activation_bytes(self, rows: int, outputs: int, element_bytes: int) -> int:
        """Measure the activations of all steps up to this size.

        Steps' shapes double in size, so all of them together take twice the largest.
        """
        return 2 * element_bytes * sum(one.rows * one.width for one in self.activation_buffers(rows, outputs))

    def _run_passes(self, kind: StepKind) -> tuple[Graph, list[Launch]]:
        graph = self._graph
        if not kind.has_prompt_inputs:
            graph = passes.drop_prompt_inputs(graph)
        graph = passes.add_taps(graph, self._taps)
        if self.adapted:
            graph = passes.add_adapters(graph, self.adapted)
        graph = expand_split_matrices(graph, self.weights)
        graph = bring_together(graph)
        if kind.trimmed:
            graph = passes.trim_rows(graph)
        return graph, fuse(graph, rotary_is_cache_position=kind.rotary_is_cache_position)

    def _launch(self, launch: Launch, buffers: Mapping[Value, Buffer], bind: Binder) -> kernels.Kernel:
        parts = [self._kernel(node, buffers, bind) for node in launch.nodes]
        if launch.fused is None:
            return parts[0]
        label = parts[-1].label
        if launch.fused is kernels.MultiLinear:
            first = launch.nodes[0]
            label = self._label(first, "+".join(node.name for node in launch.nodes), buffers[first.operands["x"]])
        return make_fused(launch.fused, parts, label)

    def _kernel(self, node: Node, buffers: Mapping[Value, Buffer], bind: Binder) -> kernels.Kernel:
        fields: dict[str, Any] = {}
        for field, operand in node.operands.items():
            if isinstance(operand, Value):
                fields[field] = buffers[operand]
            elif isinstance(operand, Parameter):
                fields[field] = self.weights[operand.name]
            else:
                fields[field] = bind(operand, node.trimmed)
        if node.out is not None:
            fields["out"] = buffers[node.out]
        if issubclass(node.kernel, kernels.RowKernel):
            fields["live"] = bind(StepInput.LIVE, node.trimmed)
        if node.kernel is kernels.Experts:
            fields["routing"] = kernels.Routing(**{name: fields.pop(name) for name in _ROUTING_FIELDS})
        sized = fields["weight"] if node.kernel is kernels.Linear else buffers[node.out or node.inputs[0]]
        return node.kernel(**fields, label=self._label(node, node.name, sized))

    def _label(self, node: Node, name: str, sized: Buffer) -> str:
        if node.scope and self._labels is not Labels.PLAIN:
            name = f"{node.scope}.{name}"
        if self._labels is Labels.SHAPES:
            return f"{name} {list(sized.shape)}"
        return name
