"""ReDrafter: a small recurrent network over the final hidden state, searched with beams."""

import functools
from typing import NamedTuple

import numpy as np

from tokenplane import Array, Buffer
from tokenplane_engine.checkpoints.tensors import EMBEDDING
from tokenplane_engine.models.decoder import FINAL_TAP
from tokenplane_engine.models.ops import RowOps
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, DrafterContext, DrafterPlan, Target
from tokenplane_engine.speculation.files import DrafterFiles
from tokenplane_engine.speculation.heads import HiddenStateDrafter
from tokenplane_engine.speculation.network import Network, residual_head

_MODEL_TYPE = "recurrent_drafting_drafter"


class Beam(NamedTuple):
    total: float
    tokens: list[int]
    """From the sequence's last one on."""
    state: Array
    """Before the last of those."""


class ReDrafter(HiddenStateDrafter):
    def __init__(self, workshop: DrafterContext, files: DrafterFiles, layers: int, beams: int) -> None:
        super().__init__()
        self._beams = beams
        self._embedding = workshop.target.weights[EMBEDDING]
        self._rnn = [files.projection(workshop, name, name) for name in ("rnn_w", "rnn_u") if f"{name}.weight" in files]
        self._entry = files.projection(workshop, "input_proj", "input_proj") if "input_proj.weight" in files else None
        self._blocks = [files.projection(workshop, f"lm_head.{j}.linear", "block") for j in range(layers)]
        self._head = files.projection(workshop, f"lm_head.{layers}", "logits")
        self.cost = workshop.share_of_target(self._head.weight)
        self._recurrence = Network(workshop, self._emit_recurrence)
        self._scoring = Network(workshop, self._emit_scoring, beams)

    def grow(self, wants: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        beams = [[Beam(0.0, want.sequence.tokens[-1:], np.zeros_like(hidden[0]))] for want in wants]
        for depth in range(max(want.depth for want in wants)):
            rows = [(index, beam) for index, want in enumerate(wants) if depth < want.depth for beam in beams[index]]
            if not rows:
                break
            tokens, states = [beam.tokens[-1] for _, beam in rows], np.stack([beam.state for _, beam in rows])
            states = self._recurrence.run(tokens, state=states).exposed["next_state"]
            joined = np.concatenate([hidden[[index for index, _ in rows]], states], axis=1)
            ((ids, probabilities),) = self._scoring.run(joined=joined).likeliest
            longer: dict[int, list[Beam]] = {index: [] for index, _ in rows}
            for (index, beam), state, its_ids, shares in zip(rows, states, ids.tolist(), probabilities, strict=True):
                totals = beam.total + np.log(shares.clip(1e-30))
                longer[index] += (
                    Beam(t, [*beam.tokens, id], state) for t, id in zip(totals, its_ids, strict=True) if id >= 0
                )
            for index, found in longer.items():
                width = self._beams if wants[index].nodes > wants[index].depth else 1
                beams[index] = sorted(found, key=lambda beam: -beam.total)[:width]
        return [
            DraftTree((beam.tokens[1:] for beam in best), want.nodes) for want, best in zip(wants, beams, strict=True)
        ]

    def _emit_recurrence(self, ops: RowOps) -> list[Buffer]:
        token, state = ops.embed(self._embedding), ops.take("state", self._embedding.shape[1])
        if self._rnn:
            w, u = self._rnn
            state = ops.activate("silu", ops.add("sum", *ops.project(token, w), *ops.project(state, u)))
        else:
            state = ops.add("sum", token, state)
        ops.expose("next_state", state)
        return []

    def _emit_scoring(self, ops: RowOps) -> list[Buffer]:
        x = ops.take("joined", 2 * self._embedding.shape[1])
        return [residual_head(ops, ops.project(x, self._entry)[0] if self._entry else x, self._blocks, self._head)]


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files, width = DrafterFiles(config.model, "redrafter"), target.config.hidden_size
    if files.config.get("model_type") != _MODEL_TYPE:
        raise files.error(f"has model_type {files.config.get('model_type')!r:.40}, not {_MODEL_TYPE}")
    files.match("hidden_size", width)
    files.match("vocab_size", target.config.vocab_size)
    inner, layers = files.size("exit_dim"), files.size("num_draft_layers", least=0)
    if inner != 2 * width:
        files.expect_linear("input_proj", inner, 2 * width, bias=True)
    for j in range(layers):
        files.expect_linear(f"lm_head.{j}.linear", inner, inner, bias=True)
    files.expect_linear(f"lm_head.{layers}", target.config.vocab_size, inner, bias=False)
    if files.config.get("rnn"):
        files.expect_linear("rnn_u", width, width, bias=True)
        files.expect_linear("rnn_w", width, width, bias=False)
    build = functools.partial(ReDrafter, files=files, layers=layers, beams=config.branches or 5)
    return DrafterPlan(build=build, weight_bytes=files.close(), taps=(FINAL_TAP,))
