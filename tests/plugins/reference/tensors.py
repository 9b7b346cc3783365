"""Buffers as PyTorch tensors."""

import numpy as np
import torch


def tensor(buffer):
    return torch.from_numpy(buffer.device.read(buffer).astype(np.float64))


def assert_holds(buffer, expected):
    torch.testing.assert_close(tensor(buffer), expected.double(), rtol=1e-5, atol=1e-5)
