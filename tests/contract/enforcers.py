"""Who holds a backend to each of its capabilities, for docs/reference.md."""

ENFORCERS = {
    "Core refuses": (
        "`Device` raises `UnsupportedError` before any hook is called, so the backend need not check.",
        [
            "weight_dtypes", "kv_dtypes", "memories", "kv_memories", "max_buffer_bytes", "copy_streams",
            "block_size_multiple", "head_sizes", "own_formats", "tensor_parallel_size",
        ],
    ),
    "Core falls back": (
        "A buffer of any other kind is allocated on the fallback backend, and its kernels run there.",
        ["weight_formats", "weight_features"],
    ),
    "The engine keeps to it": (
        "Core does not check it, and another program may pass it. The backend should decline such a kernel in "
        "`supports`, or raise from `launch` if only a buffer's contents show it.",
        [
            "activation_dtype", "tied_embeddings", "finite_kv", "max_sequences", "max_prefill_sequences", "max_rows",
            "decode_batch_sizes", "prefill_lengths", "mixed_steps", "chunk_alignment", "capture_anytime",
        ],
    ),
    "The backend keeps to it": (
        "It is a promise about results, which the conformance suite tests. With `whole_page_writes`, core also "
        "refuses a block size that does not divide `chunk_alignment`.",
        ["accumulation_dtype", "quantized_activation_bits", "batch_invariant", "whole_page_writes", "overlaps_steps"],
    ),
    "The backend refuses": (
        "The engine budgets by it, but only the backend's `allocate` raises `OutOfMemoryError`.",
        ["memory_bytes", "weight_bits", "kv_bits"],
    ),
    "No one": (
        "It is no limit. It describes the device, or guides the engine's defaults and messages.",
        [
            "device_name", "sdk_version", "ran_on", "quantization_remedy", "lazy_memory", "default_block_size",
            "step_work", "ridge_rows", "traces_prefill", "default_sequences", "default_rows",
            "sampling_bytes_per_column",
        ],
    ),
}  # fmt: skip
"""For each way of enforcing a limit: what it means, and the fields of `Capabilities` that have it."""


def enforcer_of(field):
    found = [name for name, (_, fields) in ENFORCERS.items() if field in fields]
    if len(found) != 1:
        raise LookupError(f"say once in tests/contract/enforcers.py who enforces Capabilities.{field}")
    return found[0]
