"""Plugs in an emulated card so small that measuring its peaks takes a moment. The GPU command rehearses on it."""

from tests.plugins.cuda.emulator import Gpu, plug_in
from tokenplane_cuda import peaks

peaks._ROUNDS = 4
plug_in(Gpu(multiprocessors=1, l2_bytes=1 << 14))
