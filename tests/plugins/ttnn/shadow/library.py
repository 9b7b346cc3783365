"""The module that stands where `ttnn` would. It offers only the names that the plugin needs.

Host tensors are ttnn's own, so every transfer goes through the real conversions to tiles and to each dtype.
"""

import functools
import importlib
import sys
import types
from collections import Counter

from tests.plugins.ttnn.shadow import meanings, mock_device
from tests.plugins.ttnn.shadow.tensors import DeviceTensor, Memory, dtype_name, replaced
from tests.plugins.ttnn.shadow.tracing import Traces

UNCHANGED = (
    "CoreCoord", "DRAM_MEMORY_CONFIG", "GeluVariant", "L1_MEMORY_CONFIG", "MathFidelity",
    "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "ROW_MAJOR_LAYOUT", "SDPAProgramConfig", "Shape", "ShardOrientation", "ShardStrategy", "TILE_LAYOUT", "Tensor",
    "bfloat16", "bfloat8_b", "create_sharded_memory_config", "float32", "get_memory_view",
    "init_device_compute_kernel_config", "int32", "num_cores_to_corerangeset", "to_dtype", "uint32",
)  # fmt: skip
# They decide where a result lies and how it is rounded, which the real result shows.
PLACING = ("compute_kernel_config", "dtype", "layout", "memory_config")


def install(chip):
    """From now on `import ttnn` gives the shadow, over a mock of `chip`."""
    mock_device.select(chip)
    sys.modules["ttnn"] = Shadow(importlib.import_module("ttnn"))
    return sys.modules["ttnn"]


class Shadow(types.ModuleType):
    def __init__(self, real):
        super().__init__("ttnn")
        self.__spec__, self.real = real.__spec__, real
        self.calls = Counter()
        """By name. An op counts when real ttnn has accepted it, so a replay adds none."""
        self.traces = None
        self.experimental, self.transformer = types.SimpleNamespace(), types.SimpleNamespace()
        for name in UNCHANGED:
            setattr(self, name, getattr(real, name))
        for name in (*meanings.RETURNING, *meanings.IN_PLACE, "topk"):
            *path, last = name.split(".")
            op = functools.partial(self._call, name, functools.reduce(getattr, [*path, last], real))
            setattr(functools.reduce(getattr, path, self), last, op)

    def open_device(self, *, device_id, trace_region_size):
        device = self.real.open_device(device_id=device_id, trace_region_size=trace_region_size)
        self.traces = Traces(self.real, device, trace_region_size)
        return device

    def close_device(self, device):
        meanings.require(not self.traces.live, "traces are released before their device closes")
        self.real.close_device(device)

    def synchronize_device(self, device):
        self.traces.forbid_in_capture("waiting")
        self.real.synchronize_device(device)

    def allocate_tensor_on_device(self, *arguments):
        self.calls["allocate_tensor_on_device"] += 1
        return self._new(self.real.allocate_tensor_on_device(*arguments))

    def copy_host_to_device_tensor(self, host, tensor):
        self.traces.forbid_in_capture("a write from the host")
        self.real.copy_host_to_device_tensor(host, tensor.real)
        self.calls["copy_host_to_device_tensor"] += 1
        if "int" not in dtype_name(host):
            host = self.real.to_dtype(host, self.real.float32)
        tensor.values[...] = self.real.to_layout(host, self.real.ROW_MAJOR_LAYOUT).to_numpy()

    def from_device(self, tensor):
        """The mock device is not read. It never empties its queue of reads, and hangs when that is full."""
        self.traces.forbid_in_capture("a read by the host")
        meanings.require(tensor.real.is_allocated(), "a tensor that is read is allocated")
        self.calls["from_device"] += 1
        return self.real.Tensor(tensor.values.copy(), tensor.dtype, layout=tensor.real.layout)

    def begin_trace_capture(self, device, *, cq_id):
        self.calls["begin_trace_capture"] += 1
        return self.traces.begin()

    def end_trace_capture(self, device, trace_id, *, cq_id):
        self.traces.end(trace_id, cq_id)

    def execute_trace(self, device, trace_id, *, cq_id, blocking):
        self.calls["execute_trace"] += 1
        self.traces.execute(trace_id)

    def release_trace(self, device, trace_id):
        self.traces.release(trace_id)

    def _new(self, real):
        return DeviceTensor(real, Memory(real))

    def _call(self, name, op, *arguments, **options):
        tensors = []
        positional, named = replaced((arguments, options), lambda tensor: tensors.append(tensor) or tensor.real)
        returned = op(*positional, **named)
        if not tensors:
            return returned  # Host work.
        self.calls[name] += 1
        options = {key: value for key, value in options.items() if key not in PLACING}
        if name in meanings.IN_PLACE:
            index, meaning = meanings.IN_PLACE[name]
            self._submit(_change, meaning, (arguments, options), arguments[index], tensors)
            return None
        if name == "topk":  # The only op of which the plugin takes two results.
            results = [self._new(real) for real in returned]
            for meaning, result in zip(meanings.TOP_K, results, strict=True):
                self._submit(_compute, meaning, (arguments, options), result, tensors)
            return results
        real = returned[0] if isinstance(returned, tuple | list) else returned
        if real.buffer_unique_id() == tensors[0].real.buffer_unique_id():  # A view, or an op with nothing to do.
            result = DeviceTensor(real, tensors[0].memory)
        else:
            result = self._new(real)
            self._submit(_compute, meanings.RETURNING[name], (arguments, options), result, tensors)
        return result if real is returned else [result]

    def _submit(self, run, meaning, operands, target, tensors):
        """The action holds views of memory and no tensor, as a trace holds addresses."""
        action = _nothing
        if self.traces.computes:
            arguments, options = replaced(operands, lambda tensor: tensor.values)
            evaluate = functools.partial(meaning, *arguments, **options)
            action = functools.partial(run, evaluate, target.values, target.memory.dtype)
        self.traces.submit(action, [tensor.memory for tensor in tensors])


def _compute(evaluate, result, dtype):
    values = evaluate()
    meanings.require(values.shape == result.shape, "a result has the shape that ttnn gives it")
    result[...] = meanings.rounded(values, dtype)


def _change(evaluate, target, dtype):
    evaluate()
    if dtype == "bfloat8_b":  # Sources are at least as narrow as any other target.
        target[...] = meanings.rounded(target, dtype)


def _nothing():
    pass
