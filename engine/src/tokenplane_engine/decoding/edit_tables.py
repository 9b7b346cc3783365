"""The tables on the device from which `Sample` edits logits: counts of tokens, biases and masks."""

import time
from collections import OrderedDict
from collections.abc import Container, Iterable

import numpy as np

from tokenplane import Array, Buffer, Device, Purpose, TokenplaneError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.decoding.edits import Edits
from tokenplane_engine.decoding.output_rows import OutputRows
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.scheduling.sequence import TokenSequence

_UNCOUNTED_TOKENS = 32
"""With speculation, an output's counts are written again when they lack more of its tokens than this."""
_RECENT_TOKENS = 2 * _UNCOUNTED_TOKENS  # A draft is no deeper than the other half.
_DRAFT_MASK_SECONDS = 0.05
"""Once one draft's masks have taken this long, the rest of it is rejected. That changes only the speed."""

Fields = dict[str, Buffer]
"""Some fields of a `Sample` kernel."""


def table_bytes(sequences: int, vocab_size: int) -> int:
    """Return the size of the tables of counts and of biases together."""
    return 8 * sequences * vocab_size


class _Leases:
    """Lends a table's rows to outputs. An output keeps its row until it is the one that was used least recently."""

    def __init__(self, rows: int) -> None:
        self._free = list(reversed(range(rows)))
        self.rows: OrderedDict[int, int] = OrderedDict()
        """By the number of the output's `Edits`."""

    def lend(self, numbers: Iterable[int]) -> set[int]:
        """Give each of one step's outputs a row. Return those whose row is new, and so must be written."""
        new = set()
        for number in numbers:
            if number in self.rows:
                self.rows.move_to_end(number)
            else:
                new.add(number)
        for number in sorted(new):
            self.rows[number] = self._free.pop() if self._free else self.rows.popitem(last=False)[1]
        return new


class EditTables:
    """The two large tables are allocated at once, so that no step can fail for lack of room for them.

    `Sample` counts the tokens that it draws, so a penalty costs the host nothing after an output's first step.
    With speculation a draw may be rejected. The kernel then counts nothing, and is given the latest tokens instead.
    """

    def __init__(self, device: Device, store: BufferStore, sequences: int, vocab_size: int, *, drafts: bool) -> None:
        self._device = device
        self._store = store
        self._shape = (sequences, vocab_size)
        self._has_drafts = drafts
        self._counts = store.get("counts", self._shape, "int32", Purpose.INPUT)
        self._biases = store.get("biases", self._shape, "float32", Purpose.INPUT)
        self.forget()

    def forget(self) -> None:
        """Assume nothing about what the tables hold."""
        self._count_leases = _Leases(self._shape[0])
        self._bias_leases = _Leases(self._shape[0])
        self._counted: dict[int, int] = {}  # How many tokens each row of the counts was written from.
        self._masks: tuple[Buffer | None, list[Array]] = None, []  # The last ones that were written.

    def every_field(self, size: int) -> Fields:
        """Return all the fields that a step may use, for `size` rows that use none of the tables."""
        fields = {"counts": self._counts, "biases": self._biases, "masks": self._mask_table(size)}
        for name, table in zip(("count_rows", "bias_rows", "mask_rows"), list(fields.values()), strict=True):
            fields[name] = self._choices(name, table, [-1] * size)
        return fields | ({"recent": self._recent(size)} if self._has_drafts else {})

    def counts(self, rows: OutputRows, size: int) -> Fields:
        """Return the fields for the penalties of a step that is padded to `size` rows."""
        table = self._counts
        new = self._count_leases.lend(edits.number for _, edits in rows.penalised)
        choices = [-1] * size
        recent = np.full((size, _RECENT_TOKENS), -1, np.int32) if self._has_drafts else None
        for row, edits in rows.penalised:
            choices[row] = lease = self._count_leases.rows[edits.number]
            tokens = rows.sequences[row].tokens
            if edits.number in new or (self._has_drafts and len(tokens) - self._counted[lease] > _UNCOUNTED_TOKENS):
                new.discard(edits.number)
                self._device.write(table, edits.counts(tokens)[None], start=lease)
                self._counted[lease] = len(tokens)
            if recent is not None:
                uncounted = tokens[self._counted[lease] :] + rows.paths.get(row, [])
                recent[row, : len(uncounted)] = uncounted
        fields = {"counts": table, "count_rows": self._choices("count_rows", table, choices)}
        if recent is not None:
            fields["recent"] = self._recent(size)
            self._device.write(fields["recent"], recent)
        return fields

    def biases(self, rows: OutputRows, size: int) -> Fields:
        table = self._biases
        new = self._bias_leases.lend(edits.number for _, edits in rows.biased)
        choices = [-1] * size
        for row, edits in rows.biased:
            choices[row] = lease = self._bias_leases.rows[edits.number]
            if edits.number in new:
                new.discard(edits.number)
                self._device.write(table, edits.bias_row()[None], start=lease)
        return {"biases": table, "bias_rows": self._choices("bias_rows", table, choices)}

    def masks(
        self, rows: OutputRows, size: int, running: Container[TokenSequence]
    ) -> tuple[Fields, dict[int, Exception]]:
        """Return the fields for this step's masks, and the error of each row whose mask could not be made."""
        masks: dict[int, Array] = {}
        errors: dict[int, Exception] = {}
        started = 0.0
        for row, edits in rows.masked:
            if rows.sequences[row] not in running:
                continue
            try:
                if row not in rows.paths:
                    started = time.thread_time()
                elif time.thread_time() - started > _DRAFT_MASK_SECONDS:
                    raise TokenplaneError("the masks of this draft take too long")
                else:
                    _check_reachable(edits, rows.paths[row][-1], rows.parents[row], masks, errors)
                if (mask := edits.mask(rows.sequences[row].tokens, rows.paths.get(row, ()))) is not None:
                    masks[row] = mask
            except Exception as error:
                errors[row] = error
        return (self._write_masks(masks, size) if masks else {}), errors

    def _write_masks(self, masks: dict[int, Array], size: int) -> Fields:
        """Send each distinct mask once, and none if they are those of the last step."""
        table = self._mask_table(size)
        distinct = {id(mask): mask for mask in masks.values()}
        last_table, last_masks = self._masks
        if table is not last_table or list(distinct) != list(map(id, last_masks)):
            self._device.write(table, np.stack(list(distinct.values())))
            self._masks = table, list(distinct.values())
        places = {identity: place for place, identity in enumerate(distinct)}
        choices = [-1] * size
        for row, mask in masks.items():
            choices[row] = places[id(mask)]
        return {"masks": table, "mask_rows": self._choices("mask_rows", table, choices)}

    def _mask_table(self, size: int) -> Buffer:
        return self._store.get("masks", (size, ceil_div(self._shape[1], 32)), "int32", Purpose.INPUT)

    def _recent(self, size: int) -> Buffer:
        return self._store.indices("recent", range(-1, self._shape[1]), size, _RECENT_TOKENS)

    def _choices(self, name: str, table: Buffer, choices: list[int]) -> Buffer:
        buffer = self._store.indices(name, range(-1, table.shape[0]), len(choices))
        self._store.put(buffer, choices)
        return buffer


def _check_reachable(edits: Edits, token: int, parent: int, masks: dict[int, Array], errors: Container[int]) -> None:
    """Refuse to go on from a draft token that cannot be accepted, or that would end the output."""
    is_forbidden = parent in masks and not int(masks[parent][token // 32]) >> token % 32 & 1
    if is_forbidden or parent in errors or token in edits.stops:
        raise TokenplaneError("no token can follow this draft token")
