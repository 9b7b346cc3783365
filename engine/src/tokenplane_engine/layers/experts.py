"""Mixtures of experts: a router chooses a few of many small MLPs for each token."""

from typing import NamedTuple

import attrs

from tokenplane import checks, kernels
from tokenplane_engine.checkpoints.expert_layouts import stack_experts
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.module import Module


@attrs.frozen(kw_only=True)
class RoutingRule:
    """How a token chooses `top_k` of the `experts`. `kernels.Routing` gives the equations."""

    experts: int
    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    """It multiplies every chosen expert's weight."""

    def __attrs_post_init__(self) -> None:
        group_size, left_over = divmod(self.experts, self.groups)
        checks.require(
            self.groups == 1 or (group_size > 1 and not left_over),
            f"n_group {self.groups} must divide the {self.experts} experts into groups of 2 or more",
        )
        checks.require(self.top_groups <= self.groups, f"topk_group {self.top_groups} is above n_group {self.groups}")
        candidates = self.top_groups * group_size
        checks.require(
            self.top_k <= candidates,
            f"num_experts_per_tok {self.top_k} is above the {candidates} experts to choose from",
        )


class Routes(NamedTuple):
    """A router's output, and all else that the choice of experts needs."""

    logits: Value
    rule: RoutingRule
    choice_bias: Parameter | None = None
    scales: Parameter | None = None
    """A factor for each expert, in the place of the rule's one."""


class Router(Linear):
    """Scores the experts. It is never quantised, because a small error can change which of them are chosen."""

    takes_adapters = False

    def __init__(self, width: int, rule: RoutingRule, *, bias: bool = False) -> None:
        """A router with sigmoid scores has a second bias, which counts only in the choice."""
        super().__init__(width, rule.experts, bias=bias, quantize=False)
        self.rule = rule
        is_sigmoid = rule.scoring == "sigmoid"
        self.e_score_correction_bias = Parameter((rule.experts,), keep_float32=True) if is_sigmoid else None

    def route(self, x: Value) -> Routes:
        return Routes(self(x), self.rule, self.e_score_correction_bias)


class Experts(Module):
    """`count` MLPs. Each projection holds the matrices of all of them, one below the other."""

    def __init__(
        self,
        width: int,
        inner: int,
        count: int,
        activation: str,
        *,
        gated: bool = True,
        bias: bool = False,
        clamp: kernels.ClampedGate | None = None,
    ) -> None:
        self.count = count
        self.activation = activation
        self.clamp = clamp
        self.gate_proj = Linear(width, count * inner, bias=bias) if gated else None
        self.up_proj = Linear(width, count * inner, bias=bias)
        self.down_proj = Linear(inner, count * width, bias=bias)

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        shapes = {name: linear.weight.shape for name, linear in self.find(Linear).items()}
        stack_experts(tensors, prefix, self.count, shapes)

    def forward(self, x: Value, routes: Routes) -> Value:
        rule, scales = routes.rule, routes.scales
        if scales is None and rule.scale != 1:
            scales = Parameter.full((rule.experts,), rule.scale, keep_float32=True)
        return x.recorder.emit(
            kernels.Experts,
            "experts",
            x.width,
            x=x,
            gate=self.gate_proj.weight if self.gate_proj else None,
            gate_bias=self.gate_proj.bias if self.gate_proj else None,
            up=self.up_proj.weight,
            up_bias=self.up_proj.bias,
            down=self.down_proj.weight,
            down_bias=self.down_proj.bias,
            function=self.activation,
            clamp=self.clamp,
            # The compiler gathers these into a `kernels.Routing`.
            logits=routes.logits,
            top_k=rule.top_k,
            scoring=rule.scoring,
            normalize=rule.normalize,
            choice_bias=routes.choice_bias,
            groups=rule.groups,
            top_groups=rule.top_groups,
            scales=scales,
        )


class MixtureOfExperts(Module):
    """A router and gated MLPs, in the place of a layer's one MLP. Every token also runs through `shared_experts`."""

    def __init__(
        self, width: int, inner: int, activation: str, rule: RoutingRule, shared_experts: Module | None = None
    ) -> None:
        self.gate = Router(width, rule)
        self.experts = Experts(width, inner, rule.experts, activation)
        self.shared_experts = shared_experts

    def forward(self, x: Value) -> Value:
        routed = self.experts(x, self.gate.route(x))
        return routed + self.shared_experts(x) if self.shared_experts else routed
