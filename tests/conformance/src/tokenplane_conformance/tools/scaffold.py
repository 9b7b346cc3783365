"""`tokenplane new-backend`: writes a plugin from the files in `template/`."""

import re
import shlex
from pathlib import Path
from string import Template

import importlib_metadata

from tokenplane import CONTRACT_VERSION, InvalidInputError, checks

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "__init__.py": "src/$package/__init__.py",
    "backend.py": "src/$package/backend.py",
    "kernels.py": "src/$package/kernels.py",
}
_RESERVED = ("auto", "engine", "conformance")  # The last two would replace our own distributions.


def write_scaffold(name: str, folder: Path | None = None) -> Path:
    """Nothing that exists is overwritten."""
    checks.require(
        re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) and len(name) <= 40,
        f"a backend's name is up to 40 lower-case letters, digits and single - or _, a letter first, not {name!r}",
    )
    taken = name in _RESERVED or importlib_metadata.entry_points(group="tokenplane.backends", name=name)
    checks.require(not taken, f"the name {name} is taken: choose another")
    folder = (folder or Path(f"tokenplane-{name}")).expanduser()
    words = re.split("[-_]", name)
    names = {
        "name": name,
        "package": "_".join(["tokenplane", *words]),
        "class_name": "".join(map(str.capitalize, words)) + "Backend",
        "contract_version": CONTRACT_VERSION,
        "core_version": importlib_metadata.version("tokenplane"),
    }
    try:
        # A repository that was just made counts as empty.
        if folder.exists() and any(entry.name != ".git" for entry in folder.iterdir()):
            raise InvalidInputError(f"{folder} is not empty: give --dir a new or empty folder")
        for source, target in _FILES.items():
            path = folder / Template(target).substitute(names)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (_TEMPLATE / f"{source}.in").read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(names), encoding="utf-8")
    except OSError as error:
        raise InvalidInputError(f"{folder} cannot be written: {error.strerror}") from error
    return folder


def next_steps(name: str, folder: Path) -> str:
    return (
        f"Wrote {folder}. Next:\n"
        f"  pip install -e {shlex.quote(str(folder.resolve()))}\n"
        f"  tokenplane conform --backend {name}\n"
        "Then add kernels to kernels.py, one at a time."
    )
