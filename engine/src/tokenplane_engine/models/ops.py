"""The operations that a model is written in. Each emits kernels and returns the buffer of its result."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import attrs

from tokenplane import Buffer, kernels
from tokenplane_engine.weights.split_matrix import Matrix, SplitMatrix


class Labels(enum.Enum):
    """What a kernel's label says beside its name."""

    PLAIN = enum.auto()
    LAYERS = enum.auto()
    SHAPES = enum.auto()
    """The layer, and the shape of the kernel's weight or else of its rows."""


class Projection(NamedTuple):
    name: str
    weight: Matrix
    bias: Buffer | None = None


class Adapted(NamedTuple):
    """The adapters on the device, and the module number of each weight that they may adapt."""

    pages: kernels.LoraPages
    modules: Mapping[Matrix, int]


class Activations(Protocol):
    def activation(self, name: str, rows: int, width: int, *, persistent: bool = False) -> Buffer: ...

    def row_numbers(self, rows: int) -> Buffer: ...


@attrs.frozen(kw_only=True)
class StepInputs:
    """The buffers that say what one step runs."""

    tokens: Buffer
    live: Buffer
    write: kernels.PagedBatch
    read: kernels.PagedBatch
    rotary_positions: Buffer
    """The batches' positions, unless the step holds trees or a prompt with positions of its own."""
    mask: Buffer | None
    output_rows: Buffer | None
    """The rows whose logits are wanted. None: all of them."""
    live_outputs: Buffer
    adapters: Buffer | None
    """Each row's adapter."""
    output_adapters: Buffer | None
    state: kernels.StateBatch | None
    zeros: Buffer | None
    """One index a row, for a model with `state`."""
    embedded: Mapping[str, Buffer]
    """Empty, unless the step holds a prompt's embeddings."""


class RowOps:
    """Collects the kernels of a network that takes each row by itself.

    A result's name picks its buffer, so every layer uses the same few, and a result is only good until
    the next one of that name.
    """

    def __init__(self, tokens: Buffer, live: Buffer, buffers: Activations, labels: Labels) -> None:
        self.kernels: list[kernels.Kernel] = []
        self.scope = ""
        self.given: dict[str, Buffer] = {}
        self.exposed: dict[str, Buffer] = {}
        self._tokens = tokens
        self._buffers = buffers
        self._labels = labels
        self._live = live
        self._rows = tokens.shape[0]

    def take(self, name: str, width: int) -> Buffer:
        """Rows that the host writes before each step."""
        self.given[name] = self._buffers.activation(f"given_{name}", self._rows, width, persistent=True)
        return self.given[name]

    def expose(self, name: str, x: Buffer) -> None:
        """Keeps a copy of `x`, which the host may read after the step."""
        out = self.exposed[name] = self._buffers.activation(name, *x.shape, persistent=True)
        self._gather(x, self._buffers.row_numbers(self._rows), out)

    def embed(self, table: Matrix) -> Buffer:
        out = self._result("hidden", table.shape[1])
        label = self._label("embedding", out)
        if isinstance(table, Buffer):
            return self._look_up(table, out, label)
        for index, part in enumerate(table.parts):
            assert part.place is not None
            columns = self._look_up(part.weight, self._result("part_columns", len(part.span)), label)
            self._accumulate(columns, part.place, None, out, label, is_first=index == 0)
        return out

    def norm(self, name: str, x: Buffer, weight: Buffer, eps: float) -> Buffer:
        self.kernels.append(self._norm(name, x, weight, eps, self._result("normed", x.shape[1])))
        return self._result("normed", x.shape[1])

    def norm_heads(self, name: str, x: Buffer, weight: Buffer, eps: float) -> None:
        """Norms each head of `x`, in place."""
        self.kernels.append(self._norm(name, x, weight, eps, x))

    def add(self, name: str, x: Buffer, y: Buffer) -> Buffer:
        return self._combine(kernels.Add, name, x, y, self._result(name, x.shape[1]))

    def add_norm(self, name: str, hidden: Buffer, update: Buffer, weight: Buffer, eps: float) -> Buffer:
        """Adds `update` to `hidden` in place, and returns the norm of the sum."""
        add = kernels.Add(
            x=hidden, y=update, out=hidden, live=self._live, label=self._label(f"{name}.residual", hidden)
        )
        norm = self._norm(name, hidden, weight, eps, self._result("normed", hidden.shape[1]))
        self.kernels.append(kernels.AddRmsNorm(add=add, norm=norm, label=norm.label))
        return norm.out

    def project(self, x: Buffer, *projections: Projection) -> list[Buffer]:
        results = [self._result(name, weight.shape[0]) for name, weight, _ in projections]
        linears = []
        for (name, weight, bias), out in zip(projections, results, strict=True):
            if isinstance(weight, SplitMatrix):
                self._project_in_parts(x, weight, bias, out, self._label(name, weight))
            else:
                linears.append((name, self._linear(x, weight, bias, out, self._label(name, weight))))
        if len(linears) > 1:
            names, fused = zip(*linears, strict=True)
            self.kernels.append(kernels.MultiLinear(linears=fused, label=self._label("+".join(names), x)))
        else:
            self.kernels += [linear for _, linear in linears]
        return results

    def activate(self, function: str, x: Buffer) -> Buffer:
        """In place."""
        self.kernels.append(self._activation(function, x, function))
        return x

    def gate(self, function: str, gate: Buffer, up: Buffer) -> Buffer:
        activation = self._activation(function, gate, "gate")
        multiply = kernels.Multiply(x=gate, y=up, out=gate, live=self._live, label=activation.label)
        self.kernels.append(kernels.GatedActivation(activation=activation, multiply=multiply, label=activation.label))
        return gate

    def _look_up(self, table: Buffer, out: Buffer, label: str) -> Buffer:
        self.kernels.append(kernels.Embedding(table=table, ids=self._tokens, out=out, live=self._live, label=label))
        return out

    def _linear(self, x: Buffer, weight: Buffer, bias: Buffer | None, out: Buffer, label: str) -> kernels.Linear:
        return kernels.Linear(x=x, weight=weight, bias=bias, out=out, live=self._live, label=label)

    def _project_in_parts(self, x: Buffer, matrix: SplitMatrix, bias: Buffer | None, out: Buffer, label: str) -> None:
        """Each part is two products: one that narrows `x` to the part's size, and one that widens that to `out`."""
        for index, part in enumerate(matrix.parts):
            narrowing, widening = (part.pick, part.weight) if part.pick else (part.weight, part.place)
            assert widening is not None
            columns = self._result("part_columns", len(part.span))
            self.kernels.append(self._linear(x, narrowing, None, columns, label))
            self._accumulate(columns, widening, bias, out, label, is_first=index == 0)

    def _accumulate(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, out: Buffer, label: str, *, is_first: bool
    ) -> None:
        """Adds `x @ weight.T` to the sum in `out`. The first term starts the sum, with the bias."""
        if is_first:
            self.kernels.append(self._linear(x, weight, bias, out, label))
            return
        term = self._result("part_term", out.shape[1])
        self.kernels.append(self._linear(x, weight, None, term, label))
        self.kernels.append(kernels.Add(x=out, y=term, out=out, live=self._live, label=label))

    def _activation(self, function: str, x: Buffer, name: str) -> kernels.Activation:
        return kernels.Activation(x=x, function=function, out=x, live=self._live, label=self._label(name, x))

    def _combine(
        self, kind: type[kernels.Add | kernels.Multiply], name: str, x: Buffer, y: Buffer, out: Buffer
    ) -> Buffer:
        self.kernels.append(kind(x=x, y=y, out=out, live=self._live, label=self._label(name, x)))
        return out

    def _gather(self, x: Buffer, indices: Buffer, out: Buffer) -> Buffer:
        label = self._label(out.spec.name, out)
        self.kernels.append(kernels.Gather(x=x, indices=indices, out=out, live=self._live, label=label))
        return out

    def _norm(self, name: str, x: Buffer, weight: Buffer, eps: float, out: Buffer) -> kernels.RmsNorm:
        return kernels.RmsNorm(x=x, weight=weight, eps=eps, out=out, live=self._live, label=self._label(name, x))

    def _result(self, name: str, width: int) -> Buffer:
        return self._buffers.activation(name, self._rows, width, persistent=name == "logits")

    def _label(self, name: str, sized: Matrix) -> str:
        label = f"{self.scope}.{name}" if self.scope and self._labels is not Labels.PLAIN else name
        return f"{label} {list(sized.shape)}" if self._labels is Labels.SHAPES else label


class Ops(RowOps):
    """Collects the kernels of one step of a decoder, whose rows have pages and adapters."""

    def __init__(self, inputs: StepInputs, buffers: Activations, adapted: Adapted | None, labels: Labels) -> None:
        super().__init__(inputs.tokens, inputs.live, buffers, labels)
        self._inputs = inputs
        self._adapted = adapted
        self._adapters = inputs.adapters

    def embed(self, table: Matrix) -> Buffer:
        hidden = super().embed(table)
        if embedded := self._inputs.embedded:
            self._combine(kernels.Multiply, "keep_tokens", hidden, embedded["keep"], hidden)
            self._combine(kernels.Add, "add_embeddings", hidden, embedded["embeddings"], hidden)
        return hidden

    def add_deepstack(self, index: int, x: Buffer) -> None:
        """Adds one of the prompts' features to `x`, in place."""
        if embedded := self._inputs.embedded:
            self._combine(kernels.Add, "deepstack", x, embedded[f"deepstack.{index}"], x)

    def recur(self, kind: Callable[..., kernels.Kernel], name: str, width: int, **operands: Any) -> Buffer:
        """One of the kernels that carry a state along each sequence."""
        out = self._result(name, width)
        self.kernels.append(kind(**operands, batch=self._inputs.state, out=out, label=self._label(name, out)))
        return out

    def scale(self, name: str, x: Buffer, row: Buffer) -> Buffer:
        """Multiplies each row of `x` by the one `row`, in place."""
        assert self._inputs.zeros is not None
        scales = self._gather(row, self._inputs.zeros, self._result(name, x.shape[1]))
        return self._combine(kernels.Multiply, name, x, scales, x)

    def project(self, x: Buffer, *projections: Projection) -> list[Buffer]:
        results = super().project(x, *projections)
        for (name, weight, _), out in zip(projections, results, strict=True):
            if self._adapters and self._adapted and weight in self._adapted.modules:
                self.kernels.append(
                    kernels.Lora(
                        x=x,
                        base=out,
                        out=out,
                        choices=self._adapters,
                        pages=self._adapted.pages,
                        module=self._adapted.modules[weight],
                        live=self._live,
                        label=self._label(f"{name}.lora", out),
                    )
                )
        return results

    def attend(
        self, qkv: list[Buffer], rotary: tuple[Buffer, Buffer] | None, cache: tuple[Buffer, Buffer], window: int | None
    ) -> Buffer:
        """Rotates queries and keys, stores keys and values, and attends over the cache."""
        (queries, keys, values), (key_cache, value_cache) = qkv, cache
        inputs, head_size, label = self._inputs, key_cache.shape[3], self._label("kv_write", keys)
        if "cos" in inputs.embedded:
            rotary = inputs.embedded["cos"], inputs.embedded["sin"]
        ropes = [
            kernels.Rope(
                x=x,
                out=x,
                positions=inputs.rotary_positions,
                cos=rotary[0],
                sin=rotary[1],
                head_size=head_size,
                live=self._live,
                label=self._label(name, x),
            )
            for name, x in (("q_rope", queries), ("k_rope", keys))
            if rotary
        ]
        write = kernels.KVWrite(
            keys=keys, values=values, key_cache=key_cache, value_cache=value_cache, batch=inputs.write, label=label
        )
        attention = kernels.PagedAttention(
            queries=queries,
            key_cache=key_cache,
            value_cache=value_cache,
            batch=inputs.read,
            out=self._result("attended", queries.shape[1]),
            scale=head_size**-0.5,
            window=window,
            mask=inputs.mask,
            label=self._label("attention", queries),
        )
        if ropes and inputs.rotary_positions is inputs.write.positions:
            self.kernels += (kernels.RopeKVWrite(queries=ropes[0], keys=ropes[1], write=write, label=label), attention)
        else:
            self.kernels += (*ropes, write, attention)
        return attention.out

    def keep_output_rows(self, *states: Buffer) -> list[Buffer]:
        """From here on, only the rows whose logits are wanted are computed."""
        inputs = self._inputs
        if inputs.output_rows is None:
            return list(states)
        self._live, self._rows = inputs.live_outputs, inputs.output_rows.shape[0]
        self._adapters = inputs.output_adapters
        return [self._gather(x, inputs.output_rows, self._result(f"kept_{x.spec.name}", x.shape[1])) for x in states]
