"""Shows a GGUF file as a model's folder, so that one set of readers serves both. Nothing is written to disk."""

import json
from functools import cached_property
from pathlib import Path

from tokenplane import TokenplaneError
from tokenplane_engine.checkpoints.gguf import GgufFile, read_gguf
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.models.description import ModelDescription


class GgufFolder:
    """A `Folder` whose `config.json` and text files are made from a GGUF file's metadata, when they are first read."""

    def __init__(self, gguf: GgufFile) -> None:
        self.gguf = gguf

    def __truediv__(self, name: str) -> "_MadeFile":
        return _MadeFile(self, name)

    def __fspath__(self) -> str:
        return str(self.gguf.path)

    def __str__(self) -> str:
        return str(self.gguf.path)

    @cached_property
    def config(self) -> bytes:
        from tokenplane_engine.models.from_gguf import config_from_gguf  # Other models start sooner without it.

        return json.dumps(config_from_gguf(self.gguf)).encode()

    @cached_property
    def text_files(self) -> dict[str, bytes]:
        """The tokenizer, the templates and the generation configuration, by the names of their usual files."""
        from tokenplane_engine.text.gguf_files import text_files_from_gguf

        try:
            files = text_files_from_gguf(self.gguf.metadata)
        except TokenplaneError as error:
            raise type(error)(f"{self}: {error}") from None
        return {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}

    def weights(self, model: ModelDescription) -> dict[str, Weight]:
        """Return the tensors, unread, under the names and in the forms that the model declares."""
        from tokenplane_engine.models.from_gguf import weights_from_gguf

        return weights_from_gguf(self.gguf, model)


class _MadeFile:
    """One `File` of a `GgufFolder`."""

    def __init__(self, folder: GgufFolder, name: str) -> None:
        self._folder = folder
        self._name = name

    def __str__(self) -> str:
        return f"{self._folder} (read as {self._name})"

    def exists(self) -> bool:
        return self._name == "config.json" or self._name in self._folder.text_files

    def read_bytes(self) -> bytes:
        return self._folder.config if self._name == "config.json" else self._folder.text_files[self._name]


ModelFolder = Path | GgufFolder


def as_folder(model: ModelFolder) -> ModelFolder:
    """Open the path of a GGUF file as a folder. Any folder is returned as it is."""
    if isinstance(model, Path) and model.is_file():
        return GgufFolder(read_gguf(model))
    return model
