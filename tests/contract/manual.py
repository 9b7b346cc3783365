"""Decides which lines of the surface the manual shows. Only those are promised, and only those are recorded.

The manual is the README and the pages in docs/. That includes the generated reference, since backend authors write
against it. A name is shown if it appears there as code, or did in a released manual.
"""

import re
from pathlib import Path

from tests.support.paths import ROOT

RELEASED_NAMES = Path(__file__).with_name("released_names.txt")
RETURNED = {
    "CompletionOutput", "EmbeddingOutput", "Piece", "RequestHandle", "RequestOutput", "ScoringOutput", "Stats",
    "Stream",
}  # fmt: skip
"""The manual shows the members of these on the results of calls, where the class has no need of a name."""
SETTING_OF_OPTION = {"--extension": "extensions"}
"""The manual shows an engine option by its setting of `LLM`. Only these are spelled differently."""


def names_in(text):
    """The words and URL paths in a page's code, with each dash as an underscore: `--top-k` shows `top_k`."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = re.findall(r"\w+(?:-\w+)*", code) + re.findall(r"\w+", code)
    return {_plain(word) for word in words} | set(re.findall(r"(?:/[a-z][\w.]*)+", code))


def current_names():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return set().union(*(names_in(page.read_text(encoding="utf-8")) for page in pages))


def released_names():
    lines = RELEASED_NAMES.read_text(encoding="utf-8").splitlines()
    return {name for line in lines if not line.startswith("#") for name in line.split()}


def shown_lines(lines, names):
    """Those of the surface's lines that need only `names`, and do not repeat a member of a base class."""
    return {
        key: value
        for key, value in lines.items()
        if names_needed(key, lines) <= names and not _is_inherited(key, lines)
    }


def names_needed(key, lines):
    """The names that a user must have seen to rely on a line: its own, and those of all that it is a part of."""
    kind, *words = key.split(" ")
    if kind == "hook":
        return set(words[:1])  # Its arguments and its rules come with it.
    if kind == "route":
        method, path, *fields = words
        # For what lies inside a field, the manual refers to OpenAI's specification.
        return {path.partition("/{")[0], *_optional_name(f"route {method} {path}", fields, lines)}
    if kind == "command":
        return {SETTING_OF_OPTION.get(word, _plain(word)) for word in words if not word.startswith("#")}
    if kind == "metric":
        return {words[0].removeprefix("tokenplane_")}
    if kind == "entry":
        return set(words[-1].split("."))
    if kind in ("backend", "extension", "extra", "speculative"):
        return set(words)
    parts = kind.split(".")[_module_depth(kind) :]
    owners = {name for name in parts if name not in RETURNED and not name.startswith("__")}
    return owners | _optional_name(kind, words, lines)


def _optional_name(owner, words, lines):
    """The owner's parameter or field that `words` start with, unless any call shows it: by place, or as required."""
    if not words or words[0] in ("accepts", "has", "is"):  # The line describes the owner itself.
        return set()
    value = lines[f"{owner} {words[0]}"]
    return set() if value.startswith("position") or value.endswith("required") else {words[0]}


def _is_inherited(key, lines):
    path = key.partition(" ")[0].split(".")
    depth = _module_depth(key)
    if not key.startswith("tokenplane") or len(path) < depth + 2:
        return False
    module, cls = ".".join(path[:depth]), ".".join(path[: depth + 1])
    bases = [line.removeprefix(f"{cls} is ") for line in lines if line.startswith(f"{cls} is ")]
    return any(lines.get(f"{module}.{base}{key.removeprefix(cls)}") == lines[key] for base in bases)


def _module_depth(key):
    return 2 if key.startswith(("tokenplane.checks.", "tokenplane.kernels.", "tokenplane_engine.models.")) else 1


def _plain(word):
    return word.removeprefix("--").removeprefix("no-").replace("-", "_")
