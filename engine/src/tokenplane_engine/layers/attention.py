"""Causal self-attention over a paged KV cache."""

from collections.abc import Callable
from typing import NamedTuple

from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.layers.rope import Rope


class Heads(NamedTuple):
    """The heads of an attention layer."""

    queries: int
    kv: int
    size: int


class AttentionCore(Module):
    """All that comes between an attention layer's projections. A subclass adds those, and a `forward`."""

    def __init__(
        self,
        heads: Heads,
        rope: Rope | None,
        *,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> None:
        """`scale` multiplies the scores. By default it is one over the square root of the head size."""
        self.heads = heads
        self.rope = rope
        self.query_rope = rope
        self.cache = KVCacheSpec(kv_heads=heads.kv, head_size=heads.size, window=window)
        self.scale = scale or heads.size**-0.5
        self.softcap = softcap
        self.sinks: Parameter | None = None
        self.q_norm: Module | None = None
        self.k_norm: Module | None = None

    def attend(self, queries: Value, keys: Value, values: Value) -> Value:
        """Normalise and rotate the queries and keys, store the keys and values, and attend over the cache."""
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.rope and self.query_rope:
            queries, keys = self.query_rope.rotate(queries), self.rope.rotate(keys)
        ops.write_cache(keys, values, self.cache)
        return ops.attention(queries, self.cache, self.scale, self.softcap, self.sinks)


class Attention(AttentionCore):
    """Grouped-query attention."""

    def __init__(
        self,
        width: int,
        heads: Heads,
        rope: Rope | None,
        *,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: Callable[[int], Module] | None = None,
        input_width: int | None = None,
    ) -> None:
        """`head_norm` makes the norm of each query and key head from its size, if there is one."""
        super().__init__(heads, rope, window=window, scale=scale, softcap=softcap)
        inputs = input_width or width
        self.q_proj = Linear(inputs, heads.queries * heads.size, bias=qkv_bias)
        self.k_proj = Linear(inputs, heads.kv * heads.size, bias=qkv_bias)
        self.v_proj = Linear(inputs, heads.kv * heads.size, bias=qkv_bias)
        self.o_proj = Linear(heads.queries * heads.size, width, bias=output_bias)
        if head_norm:
            self.q_norm, self.k_norm = head_norm(heads.size), head_norm(heads.size)

    def forward(self, x: Value) -> Value:
        return self.o_proj(self.attend(self.q_proj(x), self.k_proj(x), self.v_proj(x)))


class GatedAttention(Attention):
    """Attention whose output is gated. `q_proj` gives each head's queries, and then its gates."""

    q_proj: PackedLinear

    def __init__(
        self, width: int, heads: Heads, rope: Rope, *, bias: bool, head_norm: Callable[[int], Module] | None
    ) -> None:
        super().__init__(width, heads, rope, qkv_bias=bias, output_bias=bias, head_norm=head_norm)
        self.q_proj = PackedLinear(width, {"queries": heads.size, "gates": heads.size}, groups=heads.queries, bias=bias)

    def forward(self, x: Value) -> Value:
        queries, gates = self.q_proj.split(x)
        return self.o_proj(ops.sigmoid(gates) * self.attend(queries, self.k_proj(x), self.v_proj(x)))
