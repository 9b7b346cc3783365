"""ReDrafter: a small recurrent network over the final hidden state, searched with beams."""

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tokenplane import Array
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.recording import FINAL_HIDDEN, LOGITS, Graph, Recorder, Value
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import ResidualBlock
from tokenplane_engine.layers.module import Module, ModuleList
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.validation import MAX_LAYERS, Size
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, DrafterContext, DrafterPlan, Target
from tokenplane_engine.speculation.files import DrafterFiles, target_embedding
from tokenplane_engine.speculation.heads import HiddenStateDrafter
from tokenplane_engine.speculation.row_runner import RowRunner

_MODEL_TYPE = "recurrent_drafting_drafter"


class ReDrafterConfig(msgspec.Struct):
    exit_dim: Size
    num_draft_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)]
    hidden_size: Size | None = None
    vocab_size: Size | None = None
    rnn: Any = False


class ReDrafterNetwork(Module):
    def __init__(self, config: ReDrafterConfig, target: ModelDescription) -> None:
        width, inner = target.hidden_size, config.exit_dim
        self.input_proj = Linear(2 * width, inner, bias=True) if inner != 2 * width else None
        blocks = [ResidualBlock(inner) for _ in range(config.num_draft_layers)]
        self.lm_head = ModuleList([*blocks, Linear(inner, target.vocab_size)])
        self.rnn_u = Linear(width, width, bias=True) if config.rnn else None
        self.rnn_w = Linear(width, width) if config.rnn else None

    def next_state(self, token: Value, state: Value) -> Value:
        if self.rnn_w and self.rnn_u:
            return ops.silu(self.rnn_w(token) + self.rnn_u(state))
        return token + state

    def forward(self, joined: Value) -> Value:
        """Return logits, from the target's hidden state and the recurrent state side by side."""
        return self.lm_head(self.input_proj(joined) if self.input_proj else joined)


class Beam(NamedTuple):
    total: float
    """The summed log-probability of its tokens."""
    tokens: list[int]
    """From the sequence's last one on."""
    state: Array
    """The recurrent state before the last of those."""


class ReDrafter(HiddenStateDrafter):
    def __init__(
        self, context: DrafterContext, files: DrafterFiles, recurrence: Graph, scoring: Graph, beams: int
    ) -> None:
        super().__init__()
        weights = files.upload(context, recurrence, scoring)
        self.cost = context.share_of_target(weights[scoring.nodes[-1].operands["weight"].name])
        self._beams = beams
        self._recurrence = RowRunner(context, recurrence, weights)
        self._scoring = RowRunner(context, scoring, weights, top_k=beams)

    def grow(self, budgets: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        searches = [[Beam(0.0, budget.sequence.tokens[-1:], np.zeros_like(hidden[0]))] for budget in budgets]
        for depth in range(max(budget.depth for budget in budgets)):
            growing = [index for index, budget in enumerate(budgets) if depth < budget.depth and searches[index]]
            if not growing:
                break
            owners = [index for index in growing for _ in searches[index]]
            children = self._children([beam for index in growing for beam in searches[index]], hidden[owners])
            for index in growing:
                searches[index] = []
            for index, beams in zip(owners, children, strict=True):
                searches[index] += beams
            for index in growing:
                width = self._beams if budgets[index].allows_tree else 1
                searches[index] = sorted(searches[index], key=lambda beam: -beam.total)[:width]
        return [
            DraftTree((beam.tokens[1:] for beam in beams), budget.nodes)
            for budget, beams in zip(budgets, searches, strict=True)
        ]

    def _children(self, beams: list[Beam], hidden: Array) -> list[list[Beam]]:
        """Return each beam's likeliest continuations. `hidden` has a row for each beam."""
        last_tokens = [beam.tokens[-1] for beam in beams]
        states = self._recurrence.outputs(last_tokens, state=np.stack([beam.state for beam in beams]))["next_state"]
        (candidates,) = self._scoring.candidates(joined=np.concatenate([hidden, states], axis=1))
        children = []
        for row, beam in enumerate(beams):
            totals = beam.total + np.log(candidates.probabilities[row].clip(1e-30))
            ranked = zip(totals, candidates.ids[row].tolist(), strict=True)
            children.append([Beam(total, [*beam.tokens, token], states[row]) for total, token in ranked if token >= 0])
        return children


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files, model = DrafterFiles(config.model, "redrafter"), target.description
    if files.config.get("model_type") != _MODEL_TYPE:
        raise files.error(f"has model_type {files.config.get('model_type')!r:.40}, not {_MODEL_TYPE}")
    own = files.read_config(ReDrafterConfig)
    files.check_target("hidden_size", own.hidden_size, model.hidden_size)
    files.check_target("vocab_size", own.vocab_size, model.vocab_size)
    network = files.claim(ReDrafterNetwork(own, model))

    recorder = Recorder()
    token = target_embedding(model)(recorder.tokens())
    recurrence = recorder.finish({"next_state": network.next_state(token, recorder.input("state", model.hidden_size))})
    recorder = Recorder()
    scoring = recorder.finish({LOGITS: network(recorder.input("joined", 2 * model.hidden_size))})
    return DrafterPlan(
        build=lambda context: ReDrafter(context, files, recurrence, scoring, config.branches or 5),
        weight_bytes=files.close(),
        graphs=[recurrence, scoring],
        taps=(FINAL_HIDDEN,),
    )
