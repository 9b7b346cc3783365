"""An example of a third-party Tokenplane backend, on PyTorch."""

from tokenplane_torch.backend import TorchBackend

__all__ = ["TorchBackend"]
