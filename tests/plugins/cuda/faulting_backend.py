"""The cuda backend with one kernel that reads out of bounds. `test_lost_device.py` runs the suite on it."""

import attrs

import tokenplane as tp
from tokenplane_cuda import CudaBackend


class FaultsInGelu(CudaBackend):
    @tp.hookimpl
    def launch(self, kernel):
        if not isinstance(kernel, tp.kernels.Activation) or kernel.function != "gelu":
            return super().launch(kernel)
        storage = kernel.x.handle
        kernel.x.handle = attrs.evolve(storage, address=16)
        try:
            return super().launch(kernel)
        finally:
            kernel.x.handle = storage
