"""The operations that a model is written in. Each emits kernels and returns the buffer of its result."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from tokenplane import Buffer, kernels


class Projection(NamedTuple):
    name: str
    weight: Buffer
    bias: Buffer | None


@attrs.frozen(kw_only=True)
class StepInputs:
    """The buffers that say what one step runs."""

    tokens: Buffer
    live: Buffer
    write: kernels.PagedBatch
    read: kernels.PagedBatch
    output_rows: Buffer | None
    """The rows whose logits are wanted. None: all of them."""
    live_outputs: Buffer


class Ops:
    """Collects one step's kernels.

    A result's name picks its buffer, so every layer uses the same few, and a result is only good until
    the next one of that name.
    """

    def __init__(self, inputs: StepInputs, activation: Callable[[str, int, int], Buffer]) -> None:
        self.kernels: list[kernels.Kernel] = []
        self.scope = ""
        self._inputs = inputs
        self._activation = activation
        self._live = inputs.live
        self._rows = inputs.tokens.shape[0]

    def embed(self, table: Buffer) -> Buffer:
        out = self._result("hidden", table.shape[1])
        ids = self._inputs.tokens
        self.kernels.append(kernels.Embedding(table=table, ids=ids, out=out, live=self._live, label="embedding"))
        return out

    def norm(self, name: str, x: Buffer, weight: Buffer, eps: float) -> Buffer:
        self.kernels.append(self._norm(name, x, weight, eps, self._result("normed", x.shape[1])))
        return self._result("normed", x.shape[1])

    def norm_heads(self, name: str, x: Buffer, weight: Buffer, eps: float) -> None:
        """Norms each head of `x`, in place."""
        self.kernels.append(self._norm(name, x, weight, eps, x))

    def add_norm(self, name: str, hidden: Buffer, update: Buffer, weight: Buffer, eps: float) -> Buffer:
        """Adds `update` to `hidden` in place, and returns the norm of the sum."""
        add = kernels.Add(x=hidden, y=update, out=hidden, live=self._live, label=self._label(f"{name}.residual"))
        norm = self._norm(name, hidden, weight, eps, self._result("normed", hidden.shape[1]))
        self.kernels.append(kernels.AddRmsNorm(add=add, norm=norm, label=norm.label))
        return norm.out

    def project(self, x: Buffer, *projections: Projection) -> list[Buffer]:
        linears = tuple(
            kernels.Linear(
                x=x,
                weight=weight,
                bias=bias,
                out=self._result(name, weight.shape[0]),
                live=self._live,
                label=self._label(name),
            )
            for name, weight, bias in projections
        )
        label = self._label("+".join(projection.name for projection in projections))
        self.kernels.append(linears[0] if len(linears) == 1 else kernels.MultiLinear(linears=linears, label=label))
        return [linear.out for linear in linears]

    def gate(self, function: str, gate: Buffer, up: Buffer) -> Buffer:
        label = self._label("gate")
        activation = kernels.Activation(x=gate, function=function, out=gate, live=self._live, label=label)
        multiply = kernels.Multiply(x=gate, y=up, out=gate, live=self._live, label=label)
        self.kernels.append(kernels.GatedActivation(activation=activation, multiply=multiply, label=label))
        return gate

    def attend(
        self, qkv: list[Buffer], rotary: tuple[Buffer, Buffer], cache: tuple[Buffer, Buffer], window: int | None
    ) -> Buffer:
        """Rotates queries and keys, stores keys and values, and attends over the cache."""
        (queries, keys, values), (cos, sin), (key_cache, value_cache) = qkv, rotary, cache
        inputs, head_size = self._inputs, key_cache.shape[3]
        rotate_queries, rotate_keys = (
            kernels.Rope(
                x=x,
                out=x,
                positions=inputs.write.positions,
                cos=cos,
                sin=sin,
                head_size=head_size,
                live=self._live,
                label=self._label(name),
            )
            for name, x in (("q_rope", queries), ("k_rope", keys))
        )
        label = self._label("kv_write")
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
            label=self._label("attention"),
        )
        self.kernels += (
            kernels.RopeKVWrite(queries=rotate_queries, keys=rotate_keys, write=write, label=label),
            attention,
        )
        return attention.out

    def keep_output_rows(self, *states: Buffer) -> list[Buffer]:
        """From here on, only the rows whose logits are wanted are computed."""
        indices = self._inputs.output_rows
        if indices is None:
            return list(states)
        self._live, self._rows = self._inputs.live_outputs, indices.shape[0]
        kept = [self._result(f"kept_{state.spec.name}", state.shape[1]) for state in states]
        for state, out in zip(states, kept, strict=True):
            label = self._label(out.spec.name)
            self.kernels.append(kernels.Gather(x=state, indices=indices, out=out, live=self._live, label=label))
        return kept

    def _norm(self, name: str, x: Buffer, weight: Buffer, eps: float, out: Buffer) -> kernels.RmsNorm:
        return kernels.RmsNorm(x=x, weight=weight, eps=eps, out=out, live=self._live, label=self._label(name))

    def _result(self, name: str, width: int) -> Buffer:
        return self._activation(name, self._rows, width)

    def _label(self, name: str) -> str:
        return f"{self.scope}.{name}" if self.scope else name
