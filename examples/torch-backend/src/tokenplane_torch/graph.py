"""A whole step as one compiled graph. Scratch becomes the graph's own values, which the compiler may fuse away."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import tokenplane as tp
from tokenplane_torch.ops import evaluate


class CompiledStep:
    def __init__(self, step: tp.Step, compiler: str) -> None:
        self._inputs = [buffer.handle for buffer in step.inputs]
        self._outputs = [buffer for buffer in step.outputs if buffer.spec.purpose is not tp.Purpose.PAGED_KV]

        def run(*inputs: Tensor) -> list[Tensor]:
            values = dict(zip(step.inputs, inputs, strict=True))
            for kernel in step.kernels:
                values.update(evaluate(kernel, values))
            return [values[buffer] for buffer in self._outputs]

        # Fake tensors have no contents, so nothing runs now and nothing can be frozen into the graph.
        self.graph = make_fx(run, tracing_mode="fake")(*self._inputs)
        self._compiled = torch.compile(self.graph.forward, backend=compiler, fullgraph=True, dynamic=False)

    def __call__(self) -> None:
        for buffer, result in zip(self._outputs, self._compiled(*self._inputs), strict=True):
            buffer.handle.copy_(result)
