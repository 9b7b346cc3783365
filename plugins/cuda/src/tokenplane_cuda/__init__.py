"""The backend for NVIDIA GPUs: kernels that NVRTC compiles, and traces that replay as CUDA graphs."""

from tokenplane_cuda.backend import CudaBackend
from tokenplane_cuda.driver import DriverError
from tokenplane_cuda.tensor_maps import Im2colTensorMap, TiledTensorMap

__all__ = ["CudaBackend", "DriverError", "Im2colTensorMap", "TiledTensorMap"]
