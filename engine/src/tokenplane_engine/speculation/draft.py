"""Drafts with a smaller model that has the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.models.loading import ModelFiles, fetch_model, open_tokenizer, read_model
from tokenplane_engine.running.results import NotFiniteError, StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext, DrafterPlan, Target
from tokenplane_engine.speculation.interface import AcceptedNodes
from tokenplane_engine.weights.upload import load_weights

_LEAST_CATCH_UP_ROWS = 64


class _Chain(NamedTuple):
    """One sequence's draft while it grows."""

    budget: DraftBudget
    tree: DraftTree
    extended: TokenSequence
    """The sequence's tokens, followed by the draft's."""


class DraftModel(Drafter):
    """Runs only when it is asked for a draft, and then first catches up with the sequence.

    A long prompt is caught up with over several steps, which draft nothing for it, so that other requests go on.
    """

    def __init__(self, context: DrafterContext, files: ModelFiles) -> None:
        model = files.description
        is_quantized = any(tensor.format for tensor in files.tensors.values())  # Then it keeps its own formats.
        weights = load_weights(context.device, files.weights(), None if is_quantized else context.quantization)
        self.cost = context.share_of_target(*weights.values())
        self._runner = context.runner(model, weights, files.vocab_map)
        self._vocabulary = min(model.vocab_size, context.target.vocab_size)
        self._group = context.cache.group_of[model.kv_caches[0]]
        self._block_size = context.cache.block_size
        self._max_rows = context.shapes.limits.max_rows
        self._filled: dict[int, bytes] = {}  # The prefix key of each block that this model has filled.

    def propose(self, budgets: list[DraftBudget]) -> list[DraftTree]:
        trees = [DraftTree() for _ in budgets]
        chains = []
        spare_rows = max(_LEAST_CATCH_UP_ROWS, self._max_rows // 4)
        for budget, tree in zip(budgets, trees, strict=True):
            sequence = budget.sequence
            # Padding may give either model tokens that the other lacks.
            if max(sequence.tokens[sequence.drafted :]) >= self._vocabulary:
                continue
            missing_rows = self._missing_rows(sequence)
            rows = min(missing_rows, spare_rows)
            self._catch_up(sequence, rows)
            spare_rows -= rows
            if rows == missing_rows:
                chains.append(_Chain(budget, tree, sequence.with_tokens(list(sequence.tokens))))
        while chains:
            results = self._run_level(chains)
            chains = [chain for row, chain in enumerate(chains) if self._append_token(chain, results, row)]
        return trees

    def observe(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> None:
        for sequence, start, rows, _, _ in chunks:
            sequence.drafted = min(sequence.drafted, start + rows)
            self._note_filled(sequence, start)

    def _run_level(self, chains: Sequence[_Chain]) -> StepResults:
        """Run each chain's newest tokens."""
        chunks = []
        for budget, _, extended in chains:
            drafted = budget.sequence.drafted
            chunks.append(Chunk(extended, drafted, len(extended.tokens) - drafted, 1))
        samplers = [chain.budget.sampler for chain in chains]
        is_random = any(sampler.wants_random_drafts for sampler in samplers)
        mode = SamplingMode.TOP_K if is_random else SamplingMode.ARGMAX
        results = self._run(chunks, mode, [sampler.rule.temperature for sampler in samplers])
        for chain in chains:
            chain.budget.sequence.drafted = len(chain.extended.tokens)
        return results

    def _append_token(self, chain: _Chain, results: StepResults, row: int) -> bool:
        """Add a token to a chain. Returns whether the chain should grow further."""
        budget, tree, extended = chain
        try:
            token = results.token(row)
        except NotFiniteError:
            return False
        if token >= self._vocabulary:
            return False
        if budget.sampler.wants_random_drafts:
            ids, probabilities = results.candidates(row)
            known = ids < self._vocabulary
            shares = [share for share, is_known in zip(probabilities, known, strict=True) if is_known]
            token, proposal = budget.sampler.draw_draft(ids[known], shares, len(extended.tokens))
            if proposal:
                tree.proposals.append(proposal)
        tree.add(len(tree) - 1, token)
        extended.tokens.append(token)
        return len(tree) < budget.depth

    def _missing_rows(self, sequence: TokenSequence) -> int:
        """Skip the blocks that are filled already, and count the tokens that must run before drafting can start.

        The first step of drafting takes the last token, and the one before if that is all that is left in its block.
        """
        size, last = self._block_size, len(sequence.tokens) - 1
        for index in range(sequence.drafted // size, last // size):
            if self._filled.get(self._block(sequence, index)) != sequence.key(index, size):
                break
            sequence.drafted = (index + 1) * size
        if sequence.drafted == last - 1 and last % size > 0:
            return 0
        return max(0, last - sequence.drafted)

    def _catch_up(self, sequence: TokenSequence, count: int) -> None:
        """Run a sequence's next `count` tokens. Others may share its earlier blocks, so these steps are its alone."""
        first = sequence.drafted
        while sequence.drafted < first + count:
            rows = min(first + count - sequence.drafted, self._max_rows)
            self._run([Chunk(sequence, sequence.drafted, rows, 0)], SamplingMode.LOGITS, [])
            sequence.drafted += rows
        self._note_filled(sequence, first)

    def _run(self, chunks: list[Chunk], mode: SamplingMode, temperatures: list[float]) -> StepResults:
        for sequence, start, rows, _, _ in chunks:
            for index in range(start // self._block_size, ceil_div(start + rows, self._block_size)):
                self._filled.pop(self._block(sequence, index), None)
        return self._runner.run(Schedule(chunks), mode, temperatures)

    def _note_filled(self, sequence: TokenSequence, start: int) -> None:
        """Record the blocks that were completed from position `start` on."""
        size = self._block_size
        for index in range(start // size, sequence.drafted // size):
            self._filled[self._block(sequence, index)] = sequence.key(index, size)

    def _block(self, sequence: TokenSequence, index: int) -> int:
        return sequence.tables[self._group].block(index)


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files = read_model(fetch_model(config.model))
    model = files.description
    if not _has_same_tokens(files, target):
        raise InvalidInputError(
            f"the draft model {config.model} has other tokens than the model: use one of its family"
        )
    if model.states:
        raise UnsupportedError(f"the draft model {config.model} has recurrent layers, which cannot be wound back")
    return DrafterPlan(
        build=lambda context: DraftModel(context, files),
        weight_bytes=sum(tensor.nbytes for tensor in set(files.tensors.values())),
        graphs=[model.graph],
        decoder=model,
        decoder_weights=files.weights(),
    )


def _has_same_tokens(files: ModelFiles, target: Target) -> bool:
    ours, theirs = open_tokenizer(files.folder).vocabulary(), target.tokenizer.vocabulary()
    if not (ours and theirs):
        return files.description.vocab_size == target.description.vocab_size
    return all(theirs.get(token_id, token) == token for token_id, token in ours.items())
