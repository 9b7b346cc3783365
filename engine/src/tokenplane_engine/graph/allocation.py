"""Assigns a buffer to each value. Two values share one only if they are never live at the same time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenplane import kernels
from tokenplane_engine.graph.fusion import Launch
from tokenplane_engine.graph.recording import Node, Value

# The operands whose buffer a kernel may write its result to, the best first.
_IN_PLACE: dict[type[kernels.Kernel], tuple[str, ...]] = {
    kernels.Add: ("x", "y"),
    kernels.Multiply: ("x", "y"),
    kernels.Activation: ("x",),
    kernels.RmsNorm: ("x",),
    kernels.LayerNorm: ("x",),
    kernels.Rope: ("x",),
    kernels.Lora: ("base",),
}


class ActivationBuffer(NamedTuple):
    """Identifies a buffer. Steps of different shapes share those that are equal."""

    name: str
    rows: int
    width: int
    persistent: bool = False
    """Whether the host writes or reads it. Any other is scratch."""
    sharded: bool = False


def assign_buffers(
    launches: Sequence[Launch], host_values: Mapping[Value, str], rows: int, output_rows: int
) -> dict[Value, ActivationBuffer]:
    """Return the buffer of each value, for a step of `rows` whose trimmed nodes run on `output_rows`."""
    last_reader = {value: node for launch in launches for node in launch.nodes for value in node.inputs}
    computed = {node.out for launch in launches for node in launch.nodes}
    assigned = {
        value: ActivationBuffer(name, rows, value.width, persistent=True)
        for value, name in host_values.items()
        if value not in computed
    }
    live: dict[ActivationBuffer, Value] = {}  # What each scratch buffer holds.

    def choose(launch: Launch, node: Node, out: Value) -> ActivationBuffer:
        own_rows = output_rows if node.trimmed else rows
        if out in host_values:
            return ActivationBuffer(host_values[out], own_rows, out.width, persistent=True)
        if not (launch.fused is kernels.AddRmsNorm and node.kernel is kernels.RmsNorm):
            for field in _IN_PLACE.get(node.kernel, ()):
                operand = node.operands[field]
                if last_reader[operand] is node and operand not in host_values and operand.sharded == out.sharded:
                    return assigned[operand]
        number = 0
        while (buffer := ActivationBuffer(f"scratch.{number}", own_rows, out.width, sharded=out.sharded)) in live:
            number += 1
        return buffer

    for launch in launches:
        for node in launch.nodes:
            if node.out is not None and node.out not in assigned:
                assigned[node.out] = choose(launch, node, node.out)
                live[assigned[node.out]] = node.out
        # The parts of a fused kernel may run in any overlap, so its inputs stay live until all of it is done.
        for node in launch.nodes:
            for value in node.inputs:
                is_last_use = last_reader[value] is node and value is not node.out
                if is_last_use and live.get(assigned[value]) is value:
                    del live[assigned[value]]
    return assigned
