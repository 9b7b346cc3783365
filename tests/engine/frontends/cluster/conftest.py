"""Ray only ever runs in child processes, and none of it outlives a test."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PATIENCE = 400


class Scene:
    """Starts commands with the plugins and the guard in site/, and reads what those leave."""

    def __init__(self, folder, ray_folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
        self.environment = inherited | {"PYTHONPATH": path, "WITNESS": str(folder), "RAY_TMPDIR": ray_folder}
        self.started, self.seen = [], set()
        self._numbers = itertools.count()

    def start(self, *arguments, **options):
        log = self.folder / f"log-{next(self._numbers)}"
        with log.open("w") as file:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=self.environment, stderr=file, text=True, **options)
        process.said = log.read_text
        self.started.append(process)
        return process

    def tokenplane(self, *arguments, **options):
        usual = ["--served-model-name", "tiny", "--extension", "witness"]
        return self.start("-m", "tokenplane_engine", *arguments, *usual, **options)

    def wait(self, process, condition):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert process.poll() is None, process.said()
            assert time.monotonic() < deadline, process.said()
            time.sleep(0.1)
        return found

    def finish(self, process):
        return process.wait(PATIENCE), process.said()

    def pids(self, kind):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob(f"{kind}-*"))

    def devices(self):
        return [json.loads((self.folder / f"opened-{pid}").read_text()) for pid in self.pids("opened")]

    def hold(self, steps):
        (self.folder / "hold").write_text(str(steps))

    def release(self):
        (self.folder / "hold").unlink()
        for path in self.folder.glob("held-*"):
            path.unlink()

    def processes(self):
        """Those that the test has started, and all of theirs."""
        import psutil

        for process in self.started:
            if process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.seen |= {root := psutil.Process(process.pid), *root.children(recursive=True)}
        alive = []
        for process in self.seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return alive

    def check_private(self):
        import psutil

        commands, hosts = [], []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                commands.append(" ".join(process.cmdline()))
                hosts += [end.ip for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end]
        assert any("gcs_server" in command for command in commands)
        assert not any("dashboard.py" in command for command in commands)
        assert len(hosts) > 10
        assert set(hosts) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    def check_gone(self):
        deadline = time.monotonic() + PATIENCE  # After a SIGKILL, Ray's agents try for a minute to report it.
        while left := self.processes():
            assert time.monotonic() < deadline, left
            time.sleep(0.2)


@pytest.fixture
def scene(tmp_path):
    import psutil

    (folder := tmp_path / "witness").mkdir()
    ray_folder = tempfile.mkdtemp()  # A short path, since sockets lie in it.
    scene = Scene(folder, ray_folder)
    yield scene
    for process in scene.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for process in scene.started:
        process.wait()
    shutil.rmtree(ray_folder, ignore_errors=True)
    assert not (folder / "reached").exists(), (folder / "reached").read_text()
