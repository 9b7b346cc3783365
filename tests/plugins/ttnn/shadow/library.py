"""The module that stands where `ttnn` would. It offers only the names that the plugin needs.

Host tensors are ttnn's own, so every transfer goes through the real conversions to tiles and to each dtype.
"""

import functools
import importlib
import itertools
import math
import operator
import sys
import types
from collections import Counter

from tests.plugins.ttnn.shadow import evaluation, mock_device, ops
from tests.plugins.ttnn.shadow.calls import parameters
from tests.plugins.ttnn.shadow.tensors import DeviceTensor, Memory, OnOneChip, dtype_name, replaced
from tests.plugins.ttnn.shadow.tracing import Traces
from tests.plugins.ttnn.shadow.violation import require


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
        for name in ops.UNCHANGED:
            self._offer(name, operator.attrgetter(name)(real))
        for name in (*ops.RETURNING, *ops.IN_PLACE, *ops.COLLECTIVE):
            self._offer(name, functools.partial(self._call, name, operator.attrgetter(name)(real)))

    @property
    def device(self):
        """The chip or the mesh that holds the tensors."""
        return self.traces.device

    def open_device(self, *, device_id, trace_region_size, **options):
        require(not self._has_fabric(), "the fabric is off when one chip opens, or its routers hang")
        device = self.real.open_device(device_id=device_id, trace_region_size=trace_region_size, **options)
        self.traces = Traces(self.real, device, trace_region_size)
        return device

    def open_mesh_device(self, mesh_shape, *, trace_region_size, **options):
        if self._has_fabric():
            is_whole = math.prod(mesh_shape) == self.real.GetNumAvailableDevices() > 1
            require(is_whole, "a mesh with the fabric has all the chips, and two at least: take a submesh of it")
        device = self.real.open_mesh_device(mesh_shape, trace_region_size=trace_region_size, **options)
        self.traces = Traces(self.real, device, trace_region_size)
        return device

    def close_device(self, device):
        require(not self.traces.live, "traces are released before their device closes")
        self.real.close_device(device)

    def close_mesh_device(self, device):
        require(not self.traces.live, "traces are released before their device closes")
        self.real.close_mesh_device(device)

    def synchronize_device(self, device):
        self.traces.forbid_in_capture("waiting")
        self.real.synchronize_device(device)

    def allocate_tensor_on_device(self, shape, dtype, layout, device, *memory_config):
        self.calls["allocate_tensor_on_device"] += 1
        self.traces.device = device  # A submesh is not opened through this module.
        return self._new(self.real.allocate_tensor_on_device(shape, dtype, layout, device, *memory_config))

    def copy_host_to_device_tensor(self, host, tensor):
        """A host tensor has a shard for each chip, or one for all of them."""
        self.traces.forbid_in_capture("a write from the host")
        self.real.copy_host_to_device_tensor(host, tensor.real)
        self.calls["copy_host_to_device_tensor"] += 1
        if "int" not in dtype_name(host):
            host = self.real.to_dtype(host, self.real.float32)
        parts = self.real.get_device_tensors(self.real.to_layout(host, self.real.ROW_MAJOR_LAYOUT))
        require(len(parts) in (1, tensor.memory.chips), "a write reaches every chip")
        for shard, part in zip(tensor.shards, itertools.cycle(parts)):
            shard[...] = part.to_numpy()

    def narrow(self, tensor, dim, start, length):
        """A view of some of a tensor's rows."""
        require(dim == 0, "the shadow narrows the first axis only")
        offset = tensor.offset + start * math.prod(tuple(tensor.shape)[1:])
        return DeviceTensor(self.real.narrow(tensor.real, dim, start, length), tensor.memory, offset)

    def get_device_tensors(self, tensor):
        if isinstance(tensor, DeviceTensor):
            return [OnOneChip(tensor, chip) for chip in range(tensor.memory.chips)]
        return self.real.get_device_tensors(tensor)

    def from_device(self, tensor):
        """The mock device is not read. It never empties its queue of reads, and hangs when that is full."""
        self.traces.forbid_in_capture("a read by the host")
        if isinstance(tensor, OnOneChip):
            tensor, shards = tensor.tensor, [tensor.tensor.shards[tensor.chip]]
        else:
            shards = tensor.shards
        require(tensor.real.is_allocated(), "a tensor that is read is allocated")
        self.calls["from_device"] += 1
        parts = [self.real.Tensor(shard.copy(), tensor.dtype, layout=tensor.layout) for shard in shards]
        return parts[0] if len(parts) == 1 else self.real.from_host_shards(parts, self.device.shape)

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

    def _offer(self, name, value):
        *path, last = name.split(".")
        owner = self
        for part in path:
            owner = vars(owner).setdefault(part, types.SimpleNamespace())
        setattr(owner, last, value)

    def _has_fabric(self):
        return self.real.get_fabric_config() != self.real.FabricConfig.DISABLED

    def _new(self, real):
        return DeviceTensor(real, Memory(real, self.device.get_num_devices()))

    def _call(self, name, op, *arguments, **options):
        tensors = []
        positional, named = replaced((arguments, options), lambda tensor: tensors.append(tensor) or tensor.real)
        returned = op(*positional, **named)
        if not tensors:
            return returned  # Host work.
        self.calls[name] += 1
        is_several = isinstance(returned, tuple | list)
        results = [self._result(real, tensors) for real in (returned if is_several else [returned])]
        for rule in ops.RULES.get(name, ()):
            self._check(rule, arguments, options)
        is_view = name in ops.VIEWS and results[0].memory is tensors[0].memory
        if not is_view:
            action = _nothing
            if self.traces.computes:
                action = evaluation.prepare(self.device, name, (arguments, options), tensors, results)
            self.traces.submit(action, [tensor.memory for tensor in tensors])
        return results if is_several else results[0]

    def _result(self, real, operands):
        """A result shares an operand's memory if it is a view, an output tensor, or computed in place."""
        if real is None:
            return None
        for operand in operands:
            fits = math.prod(real.shape) <= operand.memory.size  # A pad may widen a view into its tiles' padding.
            if fits and real.buffer_unique_id() == operand.real.buffer_unique_id():
                return DeviceTensor(real, operand.memory, operand.offset)
        return self._new(real)

    def _check(self, rule, arguments, options):
        if "device" in parameters(rule):
            options = options | {"device": self.device}
        rule(*arguments, **options)


def _nothing():
    pass
