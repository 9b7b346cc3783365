"""Linear projections."""

from collections.abc import Mapping

from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter, RowPart
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.module import Module


class Linear(Module):
    """`x @ weight.T + bias`."""

    takes_adapters = True

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, quantize: bool = True) -> None:
        self.weight = Parameter((outputs, inputs), quantize=quantize)
        self.bias = Parameter((outputs,)) if bias else None

    def forward(self, x: Value) -> Value:
        return ops.linear(x, self.weight, self.bias)

    def part(self, x: Value, name: str, part: RowPart) -> Value:
        """Compute some of the outputs, as a projection of its own with that `name`."""
        return ops.linear(x, self.weight.rows(name, part), self.bias.rows(name, part) if self.bias else None)

    def of_joined(self, *inputs: Value) -> Value:
        """Project `inputs` as if they were joined side by side, which is the sum of a product with each."""
        start = inputs[0].width
        total = ops.linear(inputs[0], self.weight.columns("0", 0, start), self.bias)
        for index, x in enumerate(inputs[1:], 1):
            total = total + ops.linear(x, self.weight.columns(str(index), start, start + x.width))
            start += x.width
        return total


class PackedLinear(Linear):
    """Several projections that a checkpoint stores as one matrix.

    `sizes` gives each one's name and rows. With `groups`, that pattern of rows repeats, such as once for each head.
    """

    def __init__(self, inputs: int, sizes: Mapping[str, int], *, groups: int = 1, bias: bool = False) -> None:
        group_size = sum(sizes.values())
        super().__init__(inputs, groups * group_size, bias=bias)
        self.parts: dict[str, RowPart] = {}
        offset = 0
        for name, size in sizes.items():
            self.parts[name] = RowPart.strided(offset, size, group_size, groups)
            offset += size

    def split(self, x: Value) -> list[Value]:
        """Return the result of each projection."""
        return [self.part(x, name, part) for name, part in self.parts.items()]
