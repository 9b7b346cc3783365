"""The options that a user gives the backend."""

import os

import attrs

from tokenplane import checks


@attrs.frozen(kw_only=True)
class CudaOptions:
    dtype: str = attrs.field(default="bfloat16", validator=checks.one_of(("bfloat16", "float16")))
    """Of activations and of weights that are not quantised."""
    memory_bytes: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most device memory that buffers may take. None: all that is free."""
    cache_dir: str | os.PathLike[str] | None = attrs.field(
        default=None, validator=checks.rule(lambda path: isinstance(path, str | os.PathLike), "a path", optional=True)
    )
    """Where compiled kernels are kept. None: $TOKENPLANE_CUDA_CACHE, or else in the user's cache folder."""
    overlap_steps: bool = attrs.field(default=True, validator=checks.flag)
    """The engine submits each step while the one before it runs."""
    overlap_kernels: bool = attrs.field(default=True, validator=checks.flag)
    """From sm_90, a kernel starts, and loads its first weights, while the one before it finishes."""
    fuse_kernels: bool = attrs.field(default=True, validator=checks.flag)
    """In a trace, norms, rope, gates and residual adds are folded into their neighbours. A norm's last bits change."""
    wgmma: bool = attrs.field(default=True, validator=checks.flag)
    """On sm_90, prefill uses the wgmma kernels that pass their self-check. If False, it uses mma.sync."""
