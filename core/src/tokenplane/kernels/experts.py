"""A mixture of experts: each row runs through the few MLPs that its router chooses."""

import attrs

from tokenplane import checks
from tokenplane.buffers import Buffer, Purpose
from tokenplane.kernels.base import RowKernel
from tokenplane.kernels.dense import ACTIVATIONS


@attrs.frozen(kw_only=True)
class Routing:
    """How each row chooses its experts, and what each chosen expert's output is multiplied by.

        scores = scoring(logits)
        chosen = the `top_k` largest of scores + choice_bias
        weights = scores[chosen], divided by (their sum + 1e-20) if `normalize`, times scales[chosen]

    Of two equal experts, or two equal groups, the one with the lower number is chosen.
    Scores may be rounded to the activation dtype first, so a near-tie may go either way.
    The bias is added to them in the accumulation dtype.
    """

    logits: Buffer
    """[rows, experts]: the router's output."""
    top_k: int = attrs.field(validator=checks.integer())
    """The experts that each row chooses."""
    scoring: str = attrs.field(default="softmax", validator=checks.one_of(("softmax", "sigmoid")))
    """"softmax" over all the experts, or the "sigmoid" of each."""
    normalize: bool = attrs.field(default=True, validator=checks.flag)
    """Whether the chosen scores are made to add up to 1."""
    choice_bias: Buffer | None = None
    """[experts]. It counts in the choice, and not in the weights."""
    groups: int = attrs.field(default=1, validator=checks.integer())
    """The experts are this many equal runs. A group's rank is the sum of its two largest `scores + choice_bias`."""
    top_groups: int = attrs.field(default=1, validator=checks.integer())
    """A row chooses only among the experts of so many groups: those of the highest ranks."""
    scales: Buffer | None = None
    """[experts]: a last factor for each expert's weight."""


@attrs.frozen(kw_only=True)
class ClampedGate:
    """`hidden = g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u = clip(up, -limit, limit)`."""

    limit: float = attrs.field(validator=checks.number(0, 1e30, above=True))
    """The largest gate, and the largest magnitude of `up`."""
    alpha: float = attrs.field(validator=checks.number(0, 1e30, above=True))
    """The slope inside the sigmoid."""


@attrs.frozen(kw_only=True)
class Experts(RowKernel):
    """`out[r]` is the sum, over the experts that row r chooses, of the routing's weight times that expert's MLP.

        hidden = function(x @ gate.T + gate_bias) * (x @ up.T + up_bias), or function(x @ up.T + up_bias) with no gate
        MLP = hidden @ down.T + down_bias

    Each matrix and bias holds the experts' own, one below the other. The matrices may be quantised.
    An expert that a row does not choose has no effect on it, whatever its weights hold.
    If a live row's logits are not all finite, that row's output is undefined, and no other row's is.
    """

    x: Buffer
    """[rows, width]."""
    routing: Routing
    """The choice of experts."""
    up: Buffer
    """[held experts * inner, width]."""
    down: Buffer
    """[held experts * width, inner]."""
    gate: Buffer | None = None
    """It has the shape of `up`."""
    function: str = attrs.field(default="silu", validator=checks.one_of(ACTIVATIONS))
    """One of `ACTIVATIONS`."""
    clamp: ClampedGate | None = None
    """If set, it gives `hidden`. It needs a gate, and the function "silu"."""
    up_bias: Buffer | None = None
    """[held experts * inner]."""
    down_bias: Buffer | None = None
    """[held experts * width]."""
    gate_bias: Buffer | None = None
    """[held experts * inner]."""
    first_expert: int = attrs.field(default=0, validator=checks.integer(0))
    """The number of the first expert that the matrices hold. A chosen expert that they do not hold adds nothing,
    so experts that are too large for one buffer are the sum of several kernels."""

    @property
    def feature(self) -> str:
        return "experts"

    @property
    def held(self) -> range:
        """The numbers of the experts that the matrices hold."""
        return range(self.first_expert, self.first_expert + self.down.shape[0] // self.x.shape[1])

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        weight = (Purpose.WEIGHT,)
        down_rows, inner = self._expect("down", self.down, None, None, purposes=weight)
        if down_rows % width:
            self._refuse(f"needs {self.down} to hold a whole number of experts of {width} rows")
        up_rows = len(self.held) * inner
        self._expect("up", self.up, up_rows, width, purposes=weight)
        if not isinstance(self.clamp, ClampedGate | None):
            self._refuse(f"needs a ClampedGate as clamp, not {self.clamp!r}")
        if self.gate is not None:
            self._expect("gate", self.gate, up_rows, width, purposes=weight)
        elif self.gate_bias is not None or self.clamp is not None:
            self._refuse("needs a gate for its gate_bias or its clamp")
        for name, matrix in (("up", self.up), ("down", self.down), ("gate", self.gate)):
            if matrix is not None:
                self._expect_orders(name, matrix, 0, 1, len(self.held))
        if self.clamp is not None and self.function != "silu":
            self._refuse(f"needs the function silu for its clamp, not {self.function}")
        self._expect_constants(up_rows, up_bias=self.up_bias, gate_bias=self.gate_bias)
        self._expect_constants(down_rows, down_bias=self.down_bias)
        self._expect_routing(rows)
        self._expect_rows(rows, width)

    def _expect_routing(self, rows: int) -> None:
        routing = self.routing
        if not isinstance(routing, Routing):
            self._refuse(f"needs a Routing as routing, not {routing!r}")
        _, experts = self._expect("logits", routing.logits, rows, None)
        self._expect_constants(experts, choice_bias=routing.choice_bias, scales=routing.scales)
        if self.held.stop > experts:
            self._refuse(f"holds experts up to {self.held.stop - 1}, but {routing.logits} has only {experts}")
        group_size, left_over = divmod(experts, routing.groups)
        if left_over or (routing.groups > 1 and group_size < 2):
            self._refuse(f"needs groups, {routing.groups}, to divide the {experts} experts into runs of 2 or more")
        if routing.top_groups > routing.groups or routing.top_k > routing.top_groups * group_size:
            self._refuse(
                f"cannot choose {routing.top_k} experts from {routing.top_groups} of "
                f"{routing.groups} groups of {group_size}"
            )

    def _expect_constants(self, length: int, **buffers: Buffer | None) -> None:
        for name, buffer in buffers.items():
            if buffer is not None:
                self._expect(name, buffer, length, purposes=(Purpose.CONSTANT,))
