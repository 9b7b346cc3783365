"""Guesses with a smaller model that has the same tokens."""

from collections.abc import Mapping

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.source import find_model
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.models.decoder import Decoder
from tokenplane_engine.models.families import decoder_class
from tokenplane_engine.models.loading import read_model
from tokenplane_engine.running.results import NotFiniteError, StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext, DrafterPlan, Target
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.upload import load_rotary, load_weights

_LEAST_CATCH_UP_ROWS = 64


class DraftModel(Drafter):
    """It only runs when it is asked to guess, and then first catches up with the sequence.

    A long prompt is caught up with over several steps, which draft nothing for it, so that other requests go on.
    """

    def __init__(self, workshop: DrafterContext, model: Decoder) -> None:
        self.cost = workshop.share_of_target(*model.weights.values())
        self._runner = workshop.runner(model)
        self._vocabulary = min(model.config.vocab_size, workshop.target.config.vocab_size)
        self._block_size = workshop.cache.block_size
        self._max_rows = workshop.shapes.limits.max_rows
        self._filled: dict[int, bytes] = {}  # The prefix key of each page whose draft KV is complete.

    def propose(self, wants: list[DraftBudget]) -> list[DraftTree]:
        trees = [DraftTree() for _ in wants]
        live, spare_rows = [], max(_LEAST_CATCH_UP_ROWS, self._max_rows // 4)
        for want, tree in zip(wants, trees, strict=True):
            sequence = want.sequence
            # Padding may give either model tokens that the other lacks.
            if max(sequence.tokens[sequence.drafted :]) >= self._vocabulary:
                continue
            missing_rows = self._missing_rows(sequence)
            rows = min(missing_rows, spare_rows)
            self._catch_up(sequence, rows)
            spare_rows -= rows
            if rows == missing_rows:
                live.append((want, tree, sequence.with_tokens(list(sequence.tokens))))
        while live:
            chunks = [
                Chunk(own, want.sequence.drafted, len(own.tokens) - want.sequence.drafted, 1) for want, _, own in live
            ]
            random = any(want.sampler.wants_random_drafts for want, _, _ in live)
            temperatures = [want.sampler.rule.temperature for want, _, _ in live]
            results = self._run(chunks, SamplingMode.TOP_K if random else SamplingMode.ARGMAX, temperatures)
            for want, _, own in live:
                want.sequence.drafted = len(own.tokens)
            live = [entry for row, entry in enumerate(live) if self._guess(*entry, results, row)]
        return trees

    def observe(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> None:
        size = self._block_size
        for sequence, start, rows, _, _ in chunks:
            sequence.drafted = min(sequence.drafted, start + rows)
            self._note_filled(sequence, range(start // size, sequence.drafted // size))

    def _guess(self, want: DraftBudget, tree: DraftTree, own: TokenSequence, results: StepResults, row: int) -> bool:
        """Add a guess to the chain. True if it wants another."""
        try:
            token, proposal = results.best(row), None
        except NotFiniteError:
            return False
        if want.sampler.wants_random_drafts:
            ids, probabilities = results.candidates(row)
            known = ids < self._vocabulary
            if not known[0]:
                return False
            shares = [share for share, is_known in zip(probabilities, known, strict=True) if is_known]
            token, proposal = want.sampler.draw_draft(ids[known], shares, len(own.tokens))
        if token >= self._vocabulary:
            return False
        tree.add(len(tree) - 1, token)
        tree.proposals += [proposal] if proposal else []
        own.tokens.append(token)
        return len(tree) < want.depth

    def _missing_rows(self, sequence: TokenSequence) -> int:
        """Skip the pages that are filled already, and count the tokens that must run before drafting can start.

        The first step of drafting takes the last token, and the one before if that is all that is left in its page.
        """
        size, last = self._block_size, len(sequence.tokens) - 1
        while (page := sequence.drafted // size) < last // size:
            if self._filled.get(sequence.pages[page]) != sequence.key(page, size):
                break
            sequence.drafted = (page + 1) * size
        if sequence.drafted == last - 1 and last % size > 0:
            return 0
        return max(0, last - sequence.drafted)

    def _catch_up(self, sequence: TokenSequence, count: int) -> None:
        """Run its next `count` tokens. Others may share the earlier pages, so these steps are its own."""
        size, first = self._block_size, sequence.drafted
        while sequence.drafted < first + count:
            rows = min(first + count - sequence.drafted, self._max_rows)
            self._run([Chunk(sequence, sequence.drafted, rows, 0)], SamplingMode.LOGITS, [])
            sequence.drafted += rows
        self._note_filled(sequence, range(first // size, sequence.drafted // size))

    def _run(self, chunks: list[Chunk], path: SamplingMode, temperatures: list[float]) -> StepResults:
        for sequence, start, rows, _, _ in chunks:
            for page in sequence.pages[start // self._block_size : (start + rows - 1) // self._block_size + 1]:
                self._filled.pop(page, None)
        return self._runner.run(chunks, path, temperatures)

    def _note_filled(self, sequence: TokenSequence, pages: range) -> None:
        self._filled.update((sequence.pages[page], sequence.key(page, self._block_size)) for page in pages)


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    files = read_model(find_model(config.model))
    own, ours, theirs = files.config, Tokenizer(files.folder).vocabulary(), target.tokenizer.vocabulary()
    same = all(theirs.get(id, token) == token for id, token in ours.items())
    if not (same if ours and theirs else own.vocab_size == target.config.vocab_size):
        raise InvalidInputError(
            f"the draft model {config.model} has other tokens than the model: use one of its family"
        )
    if own.recurrent:
        raise UnsupportedError(f"the draft model {config.model} has recurrent layers, which cannot take back a guess")

    def build(workshop: DrafterContext) -> Drafter:
        weights = load_weights(workshop.device, files.arranged(), workshop.quantization)
        rotary = load_rotary(workshop.device, own, workshop.cache.capacity)
        return DraftModel(workshop, decoder_class(own)(own, weights, rotary, vocab_map=files.vocab_map))

    weight_bytes = sum(tensor.nbytes for tensor in set(files.tensors.values()))
    return DrafterPlan(build=build, kv=own, kv_tensors=files.arranged(), weight_bytes=weight_bytes)
