"""Which kernels run on the chip, and the scratch that they leave there."""

from collections.abc import Callable
from typing import Any

from tokenplane import Buffer, PageTableUse, kernels
from tokenplane_ttnn import experts, limits, norms, packed, paged, products, rotary, rowwise
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.kernel_families import FAMILIES
from tokenplane_ttnn.mesh.share import fused_share, is_sharded, shares_of
from tokenplane_ttnn.scratch import LiveScratch
from tokenplane_ttnn.sdk import translated
from tokenplane_ttnn.storage import Matrix, Mirrored, Rows

_IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {
    kernels.Embedding: rowwise.embedding,
    kernels.Gather: rowwise.gather,
    kernels.RmsNorm: norms.rms_norm,
    kernels.LayerNorm: norms.layer_norm,
    kernels.Linear: products.linear,
    kernels.HeadLinear: products.head_linear,
    kernels.Activation: rowwise.activation,
    kernels.Add: rowwise.add,
    kernels.Multiply: rowwise.multiply,
    kernels.Rope: rotary.rope,
    kernels.Argmax: rowwise.argmax,
    kernels.KVWrite: paged.kv_write,
    kernels.PagedAttention: paged.attention,
    kernels.PackedAttention: packed.attention,
    kernels.Experts: experts.experts,
    kernels.AddRmsNorm: norms.add_rms_norm,
    kernels.MultiLinear: products.multi_linear,
    kernels.GatedActivation: rowwise.gated_activation,
    kernels.RopeKVWrite: rotary.rope_kv_write,
    **{kind: run for family in FAMILIES for kind, run in family.IMPLEMENTATIONS.items()},
}
_FEATURES = ("dense", "sinks", "head_linear", "experts", "encoder")
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
_SCORINGS = ("softmax", "sigmoid")
_TABLE_USES = (PageTableUse.PREFILL_WRITE, PageTableUse.PREFILL_READ, PageTableUse.DECODE)
# How a kernel's field must be held, if it has that field.
_HELD_AS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("x", "y", "queries", "keys", "values", "out"), (Rows,)),
    **dict.fromkeys(("cos", "sin"), (Mirrored, Rows)),
    "weight": (Matrix, Mirrored),
    "bias": (Mirrored,),
}


def _supports(k: kernels.Kernel) -> bool:
    for family in FAMILIES:
        if type(k) in family.IMPLEMENTATIONS:
            return family.supports(k)
    if type(k) not in _IMPLEMENTATIONS or k.feature not in _FEATURES:
        return False
    if parts := k.decompose():
        return all(map(_supports, parts))
    if not all(_can_read(k, buffer) for buffer in k.buffers):
        return False
    if isinstance(k, kernels.Gather):  # It also takes its rows from a constant.
        return isinstance(k.out.handle, Rows)
    for name, kinds in _HELD_AS.items():
        if (buffer := getattr(k, name, None)) and not isinstance(buffer.handle, kinds):
            return False
    if isinstance(k, kernels.Activation):
        return k.function in _FUNCTIONS
    if isinstance(k, kernels.Experts):
        return k.function in _FUNCTIONS and k.routing.scoring in _SCORINGS and isinstance(k.routing.logits.handle, Rows)
    if isinstance(k, kernels.PagedAttention) and not _can_attend(k):
        return False
    if isinstance(k, kernels.PackedAttention):
        return packed.can_attend(k)
    if isinstance(k, kernels.Embedding):
        return not isinstance(k.table.handle, Matrix)
    if isinstance(k, kernels.RmsNorm):
        return k.weight.shape[0] % limits.TILE == 0
    if isinstance(k, kernels.Rope):
        return k.head_size <= max(limits.HEAD_SIZES)
    return not isinstance(k, kernels.PagedKernel) or _batch_fits(k)


def _can_read(k: kernels.Kernel, buffer: Buffer) -> bool:
    if buffer.spec.quantization is not None:
        return False
    if isinstance(k, kernels.Experts) and buffer in (k.routing.choice_bias, k.routing.scales):
        return buffer.dtype in ("bfloat16", "float16", "float32")  # Routing is computed in float32.
    return buffer.dtype in ("bfloat16", "int32")


def _can_attend(k: kernels.PagedAttention) -> bool:
    if k.softcap is not None or k.mask is not None:  # `feature` does not show them if there are sinks too.
        return False
    if k.batch.use is not PageTableUse.DECODE:
        return True
    width, head_size = k.queries.shape[1], k.key_cache.shape[3]
    if head_size > limits.DECODE_OUTPUT_BLOCK and head_size % limits.DECODE_OUTPUT_BLOCK:
        return False
    return width // head_size <= limits.MAX_DECODE_QUERY_HEADS and width <= limits.MAX_DECODE_QUERY_WIDTH


def _batch_fits(k: kernels.PagedKernel) -> bool:
    (rows,), (sequences, width) = k.batch.positions.shape, k.batch.table.shape
    blocks, kv_heads, _, _ = k.key_cache.shape
    if k.batch.use not in _TABLE_USES or width % limits.TABLE_ALIGNMENT:
        return False
    if k.batch.use is PageTableUse.DECODE:
        return rows <= max(limits.DECODE_BATCH_SIZES) and width <= blocks and kv_heads <= limits.TILE
    return rows % (sequences * limits.CHUNK_ALIGNMENT) == 0


class Launcher:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._scratch = LiveScratch(chip)

    def supports(self, kernel: kernels.Kernel) -> bool:
        if any(buffer.spec.memory == "host" for buffer in kernel.buffers):
            return False
        if not is_sharded(kernel):
            return _supports(kernel)
        shares = shares_of(self._chip, kernel)
        if shares is None or not all(_supports(share.kernel) for share in shares):
            return False
        # A bias that is added after a sum is in no share.
        biases = [part.bias for part in kernel.decompose() or [kernel] if isinstance(part, kernels.Linear)]
        return all(_can_read(kernel, bias) and isinstance(bias.handle, Mirrored) for bias in biases if bias)

    def launch(self, kernel: kernels.Kernel) -> None:
        with translated(f"the {type(kernel).__name__} kernel {kernel.label}".rstrip()):
            self._scratch.make_room(kernel)
            try:
                if is_sharded(kernel):
                    self._run_shares(kernel)
                else:
                    self._run(kernel)
            finally:
                self._scratch.note(kernel)

    def _run_shares(self, kernel: kernels.Kernel) -> None:
        shares = shares_of(self._chip, kernel)
        assert shares is not None, "the kernel is supported"
        if fused := fused_share(kernel, shares):
            self._run(fused)
            return
        for share in shares:
            share.run(self._run)

    def _run(self, kernel: kernels.Kernel) -> None:
        _IMPLEMENTATIONS[type(kernel)](self._chip, kernel)

    def end_step(self) -> None:
        """Free every tensor that launches have left. It may lie where a trace keeps its intermediate results."""
        self._chip.forget_shared()
        self._scratch.drop()
