"""What `whole_page_writes` allows a prefill to change, besides the slots of its live rows."""

from collections.abc import Sequence

from tokenplane import Buffer, PageTableUse, kernels
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.precision import LARGEST
from tokenplane_conformance.oracle.step import basic_kernels


def open_page_tails(step: Sequence[kernels.Kernel], state: dict[Buffer, Estimate]) -> None:
    """Before `step` is checked: let the slots after each prefilled sequence's last one hold anything finite."""
    for k in basic_kernels(step):
        if not isinstance(k, kernels.KVWrite) or k.batch.use is not PageTableUse.PREFILL_WRITE:
            continue
        size, table = k.key_cache.shape[2], state[k.batch.table].value
        for cache in k.writes:
            after = state[cache] = state[cache].copy()
            for sequence, rows, _ in k.batch.spans(state[k.batch.positions].value, state[k.batch.starts].value):
                column, last = divmod(rows.stop - rows.start - 1, size)
                tail = (after.locate(table[sequence, column]), slice(None), slice(last + 1, None))
                after.value[tail], after.slack[tail] = 0, LARGEST[cache.spec.numpy_dtype.name]
