"""Submits each step to the device, and collects its results. Nothing else in the engine does either."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from tokenplane import Buffer, DeviceLostError
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.decoding.batch import assemble
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.device_sampler import DeviceSampler
from tokenplane_engine.decoding.output_rows import OutputRows, settle_tokens
from tokenplane_engine.decoding.strategy import Changes, Strategy
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.pinned_results import PinnedResults
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.runtime.roster import Roster
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.speculation.interface import Speculation

_REPEATED = Schedule()  # The sampler needs no schedule in a decode step, whose positions are on the device.


class _InFlight(NamedTuple):
    """A plain step whose tokens have not been read. Each of its outputs ends with a pending token."""

    rows: OutputRows
    results: StepResults
    drawn: Buffer | None
    """Its tokens on the device, from which the next step is fed."""


@attrs.define(kw_only=True, eq=False)
class Pipeline:
    """Runs steps in one of three ways.

    - Where steps overlap, a plain step is committed at once, with pending tokens, and stays in flight. It is
      collected after the next step has been submitted. An output that turns out to have stopped has then run one row
      in vain, which is dropped.
    - Elsewhere a plain step is collected at once. If the device samples, the step is then repeated, with no
      scheduling and no upload, for as long as nothing happens but that each sequence gains a token.
    - Any other step goes through the decoder batch and the requests' strategies, before the next is scheduled.
    """

    roster: Roster
    scheduler: Scheduler
    cache: Cache
    heads: LMHeads
    runner: Runner
    speculation: Speculation
    sampler: DeviceSampler | None
    """None if the host samples."""
    pinned: PinnedResults | None
    """None unless steps overlap."""

    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    in_flight: _InFlight | None = None
    _rows: OutputRows | None = None  # Of the last step.
    _rows_version: int = 0  # The roster's when they were made.
    _repeats: int = 0

    def run(self, schedule: Schedule) -> None:
        """Submit a step, and collect the one before it. A failure ends the requests that are in the step."""
        self._repeats = 0
        try:
            self._run(self.speculation.add_drafts(schedule, self._strategy_of))
        except Exception as error:
            self.drain()  # The failed step may have overwritten the pending tokens on the device.
            self.roster.fail(schedule.sequences, error)

    def repeat(self) -> bool:
        """Run the last step again, one position further, if that is what the scheduler would choose."""
        rows = self._rows
        if not self._repeats or rows is None or self._rows_version != self.roster.version:
            return False
        self._repeats -= 1
        self.steps += 1
        self.computed_tokens += len(rows.sequences)
        try:
            results = self.runner.repeat()
            if self.sampler and rows.needs_sampler:
                self.sampler.run(_REPEATED, rows, results, self.roster.owners)
            if self._repeats:
                for row, sequence in enumerate(rows.sequences):
                    sequence.computed = sequence.logits_from = sequence.computed + 1
                    sequence.tokens.append(~row)
            else:
                self._advance(Schedule(decodes=list(rows.sequences)), rows.completions or [])
            self._settle(rows, results)
        except Exception as error:
            self.roster.fail(rows.sequences, error)
        return True

    def drain(self) -> None:
        """Wait for the step in flight, if there is one, and give each of its outputs its token."""
        step, self.in_flight = self.in_flight, None
        try:
            if step is not None:
                self._settle(step.rows, step.results)
        except DeviceLostError:
            self.in_flight = step  # The caller may be a warm-up, so the next step must find that out too.
            raise

    def forget(self) -> None:
        """Let go of the last step, and so of its requests."""
        self._rows = None
        if self.sampler:
            self.sampler.release()

    def _run(self, schedule: Schedule) -> None:
        rows, version = self._rows, self.roster.version
        if rows is None or self._rows_version != version or not rows.serves(schedule):
            rows = OutputRows(schedule, self.roster.owners, may_be_plain=not self.speculation.is_on)
            self._rows, self._rows_version = rows, version
        results = self._submit(schedule, rows)
        if rows.completions is None:
            self.drain()
            self._collect(schedule.chunks, results)
        elif self.pinned:
            drawn = results.chosen
            self.pinned.keep(results)
            self.drain()
            self._advance(schedule, rows.completions)
            self.in_flight = _InFlight(rows, results, drawn)
        else:
            self._advance(schedule, rows.completions)
            self._settle(rows, results)
            self._plan_repeats(schedule)

    def _submit(self, schedule: Schedule, rows: OutputRows) -> StepResults:
        """Start a step on the device."""
        self.computed_tokens += schedule.rows
        if self.speculation.is_on:
            self.cache.flush()  # The drafts may have taken blocks that must be cleared.
        self.heads.switch()
        mode = rows.mode if rows.mode in self.runner.modes else SamplingMode.LOGITS
        drawn = self.in_flight.drawn if self.in_flight else None
        results = self.runner.run(schedule, mode, rows.temperatures, None, drawn)
        self.steps += 1
        if self.sampler and rows.needs_sampler:
            if rows.has_grammar:
                self.drain()  # A mask depends on the last token. The model runs meanwhile.
            self.sampler.run(schedule, rows, results, self.roster.owners)
        return results

    def _advance(self, schedule: Schedule, completions: list[Completion]) -> None:
        """Commit a plain step, and give each of its outputs a pending token."""
        outputs: Iterable[tuple[int, Completion]] = enumerate(completions)
        if self._rows_version != self.roster.version:  # Some of its sequences have ended in the step before.
            owners = self.roster.owners
            schedule = schedule.of(owners)
            outputs = [(row, completion) for row, completion in outputs if completion.sequence in owners]
        self.scheduler.commit(schedule)
        self.cache.save_states()
        for row, completion in outputs:
            sequence = completion.sequence
            sequence.logits_from = length = sequence.computed
            sequence.tokens.append(~row)
            if length + 1 >= completion.max_length and self.pinned:
                self.scheduler.remove(sequence)  # That token is its last, so another sequence can have its place.

    def _plan_repeats(self, schedule: Schedule) -> None:
        if self.sampler is None or self.heads.are_swappable or self._rows_version != self.roster.version:
            return
        repeats = self.scheduler.repeats(schedule)
        if repeats and self.runner.prepare_repeats(len(schedule.decodes)):
            self._repeats = repeats

    def _settle(self, rows: OutputRows, results: StepResults) -> None:
        """Read a plain step's tokens, and put them in place of the pending ones."""
        try:
            count, ended, errors = settle_tokens(rows, results, self.roster.owners)
        except Exception as error:
            return self.roster.fail(rows.sequences, error)
        self.generated_tokens += count
        for sequence, cause in errors:
            self.roster.fail([sequence], cause)
        if ended:
            self.roster.branch([], ended)

    def _collect(self, chunks: list[Chunk], results: StepResults) -> None:
        """Give each request its rows of a step, and then tell the scheduler what they made of them."""
        batch = assemble(chunks, self.speculation.decoder_tokens)
        owners, changes = self.roster.owners, Changes()
        errors: dict[Request, Exception] = {}
        for step in batch.steps:
            for entry, rows in step:
                request = owners.get(entry.sequence)  # It may have ended in the step before.
                if request and request not in errors:
                    try:
                        request.take(entry, rows, results, changes)
                    except Exception as error:
                        errors[request] = error
        self.generated_tokens += changes.tokens
        kept = self.speculation.keep_accepted(chunks, batch.entries, changes.accepted, results)
        self.scheduler.commit(Schedule(kept).of(owners))
        self.cache.save_states()
        for request, cause in errors.items():
            self.roster.fail(request.sequences, cause)
        if changes.forks or changes.ended:
            self.roster.branch(changes.forks, changes.ended)

    def _strategy_of(self, sequence: TokenSequence) -> Strategy:
        return self.roster.owners[sequence].strategy
