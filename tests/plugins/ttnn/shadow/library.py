"""The module that stands where `ttnn` would. It offers only the names that the plugin needs.

Host tensors are ttnn's own, so every transfer goes through the real conversions to tiles and to each dtype.
"""

import functools
import importlib
import operator
import sys
import types
from collections import Counter

from tests.plugins.ttnn.shadow import mock_device, ops
from tests.plugins.ttnn.shadow.calls import Call, parameters
from tests.plugins.ttnn.shadow.formats import BLOCK_FLOAT_BITS, rounded
from tests.plugins.ttnn.shadow.tensors import DeviceTensor, Memory, dtype_name, replaced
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
        self.device = self.traces = None
        for name in ops.UNCHANGED:
            self._offer(name, operator.attrgetter(name)(real))
        for name in (*ops.RETURNING, *ops.IN_PLACE):
            self._offer(name, functools.partial(self._call, name, operator.attrgetter(name)(real)))

    def open_device(self, *, device_id, trace_region_size, **options):
        self.device = self.real.open_device(device_id=device_id, trace_region_size=trace_region_size, **options)
        self.traces = Traces(self.real, self.device, trace_region_size)
        return self.device

    def close_device(self, device):
        require(not self.traces.live, "traces are released before their device closes")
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
        require(tensor.real.is_allocated(), "a tensor that is read is allocated")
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

    def _offer(self, name, value):
        *path, last = name.split(".")
        owner = self
        for part in path:
            owner = vars(owner).setdefault(part, types.SimpleNamespace())
        setattr(owner, last, value)

    def _new(self, real):
        return DeviceTensor(real, Memory(real))

    def _call(self, name, op, *arguments, **options):
        tensors = []
        positional, named = replaced((arguments, options), lambda tensor: tensors.append(tensor) or tensor.real)
        returned = op(*positional, **named)
        if not tensors:
            return returned  # Host work.
        self.calls[name] += 1
        is_several = isinstance(returned, tuple | list)
        results = [self._result(real, tensors) for real in (returned if is_several else [returned])]
        if name in ops.RULES:
            self._check(ops.RULES[name], arguments, options)
        is_view = name in ops.VIEWS and results[0].memory is tensors[0].memory
        if not is_view:
            action = self._action(name, arguments, options, tensors, results) if self.traces.computes else _nothing
            self.traces.submit(action, [tensor.memory for tensor in tensors])
        return results if is_several else results[0]

    def _result(self, real, operands):
        """A result shares an operand's memory if it is a view, an output tensor, or computed in place."""
        if real is None:
            return None
        for operand in operands:
            if real.buffer_unique_id() == operand.real.buffer_unique_id():
                return DeviceTensor(real, operand.memory)
        return self._new(real)

    def _check(self, rule, arguments, options):
        if "device" in parameters(rule):
            options = options | {"device": self.device}
        rule(*arguments, **options)

    def _action(self, name, arguments, options, tensors, results):
        """The op's work. It holds views of memory and no tensor, as a trace holds addresses."""
        changes, meaning = ops.IN_PLACE.get(name) or ((), ops.RETURNING[name])
        given = dict(enumerate(arguments)) | options
        changed = [given[place] for place in changes if given.get(place) is not None]
        results = [tensor for tensor in results if tensor is not None]
        wanted = parameters(meaning)
        named = {key: value for key, value in options.items() if key in wanted or key not in ops.SETTINGS}
        positional, named = replaced((arguments, named), lambda tensor: tensor.values)
        if "call" in wanted:
            named["call"] = Call(self.device, [(tensor.values, tensor) for tensor in tensors], results, options)
        evaluate = functools.partial(meaning, *positional, **named)
        return functools.partial(_compute, evaluate, _targets(results), _targets(changed))


def _targets(tensors):
    return [(tensor.values, tensor.memory.dtype) for tensor in tensors]


def _compute(evaluate, results, changed):
    """A result for which the meaning gives nothing keeps what its memory held."""
    computed = evaluate()
    if not isinstance(computed, tuple):
        computed = (computed,)
    for values, (result, dtype) in zip(computed, results, strict=False):
        if values is not None:
            require(values.shape == result.shape, f"a result has the shape {result.shape}, and not {values.shape}")
            result[...] = rounded(values, dtype)
    for target, dtype in changed:
        if dtype in BLOCK_FLOAT_BITS:  # A cache is large, so a meaning rounds what it writes to any other dtype.
            target[...] = rounded(target, dtype)


def _nothing():
    pass
