"""The contract between an LLM engine and its hardware backends."""

from tokenplane import checks, kernels
from tokenplane.backend import Backend, Probe
from tokenplane.buffers import DTYPES, FLOAT_DTYPES, KV_DTYPES, Array, Buffer, BufferSpec, MemoryInfo, Purpose
from tokenplane.capabilities import Capabilities, Peaks
from tokenplane.device import Device
from tokenplane.discovery import BackendInfo, find_backend, inspect_backend, list_backends
from tokenplane.errors import (
    DeviceLostError,
    InvalidInputError,
    OutOfMemoryError,
    PluginError,
    TokenplaneError,
    UnsupportedError,
)
from tokenplane.handles import Event, Trace
from tokenplane.hookspecs import hookimpl
from tokenplane.host import host_memory_available, host_threads
from tokenplane.kv_quantization import dequantize_kv, quantize_kv
from tokenplane.l2 import L2Grant, L2Policy, L2State
from tokenplane.lora import LoraCacheConfig
from tokenplane.opening import open_device
from tokenplane.packing import PACKED_ALIGNMENT, PackedLayout
from tokenplane.paging import PagedKVCacheConfig, PageGeometry, PageTableLayout, PageTableRequest, PageTableUse
from tokenplane.quantization import FORMAT_FEATURES, QuantFormat, QuantizedArray
from tokenplane.rounding import quantize
from tokenplane.sharding import ShardPlan, plan_shards
from tokenplane.tracing import Step, TraceConfig, WarmupConfig
from tokenplane.versions import CONTRACT_VERSION

__all__ = [
    "CONTRACT_VERSION", "DTYPES", "FLOAT_DTYPES", "FORMAT_FEATURES", "KV_DTYPES", "PACKED_ALIGNMENT", "Array",
    "Backend", "BackendInfo", "Buffer", "BufferSpec", "Capabilities", "Device", "DeviceLostError", "Event",
    "InvalidInputError", "L2Grant", "L2Policy", "L2State", "LoraCacheConfig", "MemoryInfo", "OutOfMemoryError",
    "PackedLayout", "PageGeometry", "PageTableLayout", "PageTableRequest", "PageTableUse", "PagedKVCacheConfig",
    "Peaks", "PluginError", "Probe", "Purpose", "QuantFormat", "QuantizedArray", "ShardPlan", "Step",
    "TokenplaneError", "Trace", "TraceConfig", "UnsupportedError", "WarmupConfig", "checks", "dequantize_kv",
    "find_backend", "hookimpl", "host_memory_available", "host_threads", "inspect_backend", "kernels", "list_backends",
    "open_device", "plan_shards", "quantize", "quantize_kv",
]  # fmt: skip
