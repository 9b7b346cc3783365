"""An export's folder. No file is read from outside it, whatever a path in the graph or a link says."""

import os
from pathlib import Path

from tokenplane import InvalidInputError
from tokenplane_engine.checkpoints.layout import GRAPHS


class ExportFolder:
    def __init__(self, folder: Path) -> None:
        self.root = Path(os.path.realpath(folder))
        self._allowed, self._external = [self.root], dict[str, Path]()
        # The files of a snapshot in the hub's cache are links to the blobs of its repository, or of the whole cache.
        for parent in self.root.parents:
            if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
                self._allowed += [parent.parent / "blobs", parent.parent.parent / "blobs"]
        found = [self.root / name for name in GRAPHS if os.path.lexists(self.root / name)]
        if not found:
            raise InvalidInputError(f"{folder} has no {' or '.join(GRAPHS)}: give the graph that name")
        self.graph = self._checked(found[0])

    def find(self, name: str) -> Path | None:
        """A file that goes with the graph: the one beside it, or else the one at the top."""
        paths = (self.graph.parent / name, self.root / name)
        return next((self._checked(path) for path in paths if os.path.lexists(path)), None)

    def external(self, location: str) -> Path:
        """The file that the graph names for a tensor's data."""
        if location not in self._external:
            path = Path(os.path.normpath(self.graph.parent / location))
            if "\0" in location or os.path.isabs(location) or not path.is_relative_to(self.root):
                raise InvalidInputError(f"external data {location!r:.200} is not a relative path inside {self.root}")
            self._external[location] = self._checked(path)
        return self._external[location]

    def _checked(self, path: Path) -> Path:
        target = Path(os.path.realpath(path))
        if not any(target.is_relative_to(allowed) for allowed in self._allowed):
            raise InvalidInputError(f"{path} is a link that leads outside {self.root}: put the file itself there")
        if not os.path.isfile(target):
            raise InvalidInputError(f"{str(path)!r:.300} is missing, or is not a file: copy the whole export")
        return path
