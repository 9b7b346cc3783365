"""An extension through which a test steers the engine in a server's process, by files in a folder."""

import ctypes
import json
import time
from contextlib import contextmanager
from pathlib import Path

import tokenplane as tp
from tests.support.paths import ROOT
from tests.support.tiny_chat_model import EOS, make_tokenizer


class Puppet:
    """The server's side. It acts as the host reads a step's result."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._script = []

    @tp.hookimpl(wrapper=True)
    def read(self, buffer):
        while (self._folder / "hold").exists():
            (self._folder / "held").touch()
            time.sleep(0.005)
        if (self._folder / "lose").exists():
            raise tp.DeviceLostError("the card fell off the bus")
        if (self._folder / "freeze").exists():
            ctypes.PyDLL(None).sleep(3600)  # With the GIL held.
        if (self._folder / "fail").exists():
            (self._folder / "fail").unlink()
            raise RuntimeError("a kernel misfired")
        if (self._folder / "say").exists():
            self._script = json.loads((self._folder / "say").read_text())
            (self._folder / "say").unlink()
        while not self._script and (self._folder / "hold after script").exists():
            time.sleep(0.005)
        data = yield
        if self._script and buffer.spec.name in ("best", "candidates"):
            data[...] = self._script.pop(0)
        return data


class Strings:
    """The test's side."""

    def __init__(self, folder):
        self._folder = folder
        (info := folder / "puppet-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: puppet\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[tokenplane.extensions]\npuppet = tests.support.puppet:Puppet\n")
        self.options = ("--extension", f"puppet={folder}")
        self.env = {"PYTHONPATH": f"{folder}:{ROOT}"}

    def say(self, text, tokenizer=None):
        """What the next greedy request says."""
        ids = (tokenizer or make_tokenizer()).encode(text, add_special_tokens=False).ids
        (self._folder / "say").write_text(json.dumps([*ids, EOS]))

    def pull(self, name):
        (self._folder / name).touch()

    def release(self, name):
        (self._folder / name).unlink()

    def is_held(self):
        return (self._folder / "held").exists()

    @contextmanager
    def hold(self):
        """No step ends within the block."""
        (self._folder / "held").unlink(missing_ok=True)
        self.pull("hold")
        try:
            yield
        finally:
            self.release("hold")
