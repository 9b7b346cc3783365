"""Finds an export's files. None is read from outside its folder, whatever a path in the graph or a link says."""

import os
from pathlib import Path

from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.layout import GRAPHS


class ExportFolder:
    """The folder of an ONNX export. `graph` is the path of its graph."""

    def __init__(self, folder: Path) -> None:
        self.root = Path(os.path.realpath(folder))
        self._allowed = [self.root]
        self._external: dict[str, Path] = {}
        # The files of a snapshot in the hub's cache are links to the blobs of its repository, or of the whole cache.
        for parent in self.root.parents:
            if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
                self._allowed += [parent.parent / "blobs", parent.parent.parent / "blobs"]
        found = [self.root / name for name in GRAPHS if os.path.lexists(self.root / name)]
        if not found:
            raise InvalidInputError(f"{folder} has no {' or '.join(GRAPHS)}: give the graph that name")
        self.graph = self._checked(found[0])

    def find(self, name: str) -> Path | None:
        """Return the file of this name beside the graph, or else at the top of the folder, or else None."""
        for path in (self.graph.parent / name, self.root / name):
            if os.path.lexists(path):
                return self._checked(path)
        return None

    def external(self, location: str) -> Path:
        """Return the file that the graph names for a tensor's data."""
        if location not in self._external:
            path = Path(os.path.normpath(self.graph.parent / location))
            if "\0" in location or os.path.isabs(location) or not path.is_relative_to(self.root):
                raise InvalidInputError(f"external data {location!r:.200} is not a relative path inside {self.root}")
            self._external[location] = self._checked(path)
        return self._external[location]

    def _checked(self, path: Path) -> Path:
        """Return `path`, after checking that it leads to a file inside the export."""
        target = Path(os.path.realpath(path))
        if not any(target.is_relative_to(allowed) for allowed in self._allowed):
            raise InvalidInputError(f"{path} is a link that leads outside {self.root}: put the file itself there")
        if not os.path.isfile(target):
            raise InvalidInputError(f"{str(path)!r:.300} is missing, or is not a file: copy the whole export")
        return path
