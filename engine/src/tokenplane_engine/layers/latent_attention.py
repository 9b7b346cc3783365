"""Multi-head latent attention, whose cache holds one compressed vector for a token in place of every head's."""

from typing import NamedTuple

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.attention import AttentionCore, Heads
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.layers.rope import Rope, pairs_to_halves

_NORM_EPS = 1e-6
"""The two inner norms have it whatever the model's `rms_norm_eps`."""


class LatentSizes(NamedTuple):
    heads: int
    query_rank: int | None
    """None if the queries come from one projection."""
    latent: int
    unrotated: int
    """The columns of a query or key head that have no position. The rotated ones follow them."""
    value: int


class LatentAttention(AttentionCore):
    """Each head's keys and values are `kv_b_proj` of the latent, and one rotated key is shared by all heads.

    They are never computed. Each head's matrix for the keys is applied to its query, and its matrix for the values
    to its result. Between the two is plain attention over one KV head of `[rotated key, latent]`.
    """

    def __init__(
        self, width: int, sizes: LatentSizes, rope: Rope, *, scale: float, interleaved: bool, bias: bool = False
    ) -> None:
        """`rope` is over the rotated columns alone. With `interleaved`, it pairs each of them with the next."""
        cached = rope.size + sizes.latent
        super().__init__(Heads(sizes.heads, 1, cached), attrs.evolve(rope, head_size=cached), scale=scale)
        self.sizes = sizes
        self.rotated = rope.size
        self.interleaved = interleaved
        queries = sizes.heads * (sizes.unrotated + rope.size)
        if sizes.query_rank is None:
            self.q_proj = Linear(width, queries)
        else:
            self.q_a_proj = Linear(width, sizes.query_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(sizes.query_rank, _NORM_EPS)
            self.q_b_proj = Linear(sizes.query_rank, queries)
        self.kv_a_proj_with_mqa = PackedLinear(width, {"latent": sizes.latent, "key": rope.size}, bias=bias)
        self.kv_a_layernorm = RMSNorm(sizes.latent, _NORM_EPS)
        self.kv_b_proj = Linear(sizes.latent, sizes.heads * (sizes.unrotated + sizes.value), quantize=False)
        self.o_proj = Linear(sizes.heads * sizes.value, width, bias=bias)

    def forward(self, x: Value) -> Value:
        sizes, cached, expansion = self.sizes, self.heads.size, self.kv_b_proj.weight
        queries = self.q_proj(x) if sizes.query_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        shape = (sizes.heads * cached, sizes.unrotated + self.rotated)
        queries = ops.head_linear(queries, expansion.rearranged("keys", shape, self._query_matrices))

        # No kernel joins rows, so a product with some columns of the identity matrix puts each part in its place.
        latent, key = self.kv_a_proj_with_mqa.split(x)
        place_latent = Parameter.constant(
            f"place_latent_{cached}_{sizes.latent}",
            (cached, sizes.latent),
            np.float16,
            lambda: np.eye(cached, sizes.latent, -self.rotated),
        )
        place_key = Parameter.constant(
            f"place_key_{cached}_{self.rotated}_{self.interleaved}",
            (cached, self.rotated),
            np.float16,
            self._key_places,
        )
        values = ops.linear(self.kv_a_layernorm(latent), place_latent)
        results = self.attend(queries, values + ops.linear(key, place_key), values)

        shape = (sizes.heads * sizes.value, cached)
        return self.o_proj(ops.head_linear(results, expansion.rearranged("values", shape, self._value_matrices)))

    def _key_places(self) -> Array:
        """Return the matrix that puts the rotated columns first, in the order in which `Rope` pairs them."""
        places = np.eye(self.heads.size, self.rotated)
        if self.interleaved:
            places[: self.rotated] = places[pairs_to_halves(self.rotated, self.rotated)]
        return places

    def _query_matrices(self, expansion: Array) -> Array:
        """Return, for each head, the matrix that takes `[unrotated, rotated]` to `[rotated, latent]`."""
        heads, unrotated = self.sizes.heads, self.sizes.unrotated
        to_keys = expansion.reshape(heads, -1, self.sizes.latent)[:, :unrotated]
        matrices = np.zeros((heads, self.heads.size, unrotated + self.rotated), expansion.dtype)
        matrices[:, :, unrotated:] = self._key_places()
        matrices[:, self.rotated :, :unrotated] = to_keys.swapaxes(1, 2)
        return matrices

    def _value_matrices(self, expansion: Array) -> Array:
        """Return, for each head, the matrix that takes `[rotated, latent]` to its value."""
        matrices = np.zeros((self.sizes.heads, self.sizes.value, self.heads.size), expansion.dtype)
        by_head = expansion.reshape(self.sizes.heads, -1, self.sizes.latent)
        matrices[:, :, self.rotated :] = by_head[:, self.sizes.unrotated :]
        return matrices
