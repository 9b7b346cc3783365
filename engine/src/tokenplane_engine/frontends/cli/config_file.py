"""Reads `--config FILE`: a YAML mapping from the names of a command's options to their values.

A value is taken as the text that was written, just as on the command line. So YAML's own guesses never change
one: the key 012345 keeps its zero, and the name `no` is not false.
"""

from __future__ import annotations

import difflib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tokenplane import InvalidInputError, checks
from tokenplane_engine.files import read_text

if TYPE_CHECKING:
    import yaml

_NULL = "tag:yaml.org,2002:null"
_JSON_OPTIONS = ("speculative", "limit_mm_per_prompt", "mm_processor_kwargs")
"""These take a JSON object on the command line, and so a mapping here."""
_VARIABLE = re.compile(r"\$\{.+\}|\$[A-Z_][A-Z0-9_]*")


def use_config_file(context: typer.Context, path: str | None) -> str | None:
    """Make the file's values the command's defaults, so that the command line wins. It is an option's callback."""
    if path is not None:
        context.default_map = _read_defaults(context, Path(path))
    return path


def _read_defaults(context: typer.Context, path: Path) -> dict[str, Any]:
    options = _options_by_key(context)
    defaults: dict[str, Any] = {}
    for key_node, node in _read_pairs(path):
        written = str(key_node.value)
        key = written.removeprefix("--").replace("_", "-")
        try:
            if key not in options:
                close = difflib.get_close_matches(key, options, n=1, cutoff=0.75)
                remedy = f"did you mean {close[0]}?" if close else f"see `{context.command_path} --help`"
                raise InvalidInputError(f"is not an option: {remedy}")
            option = options[key]
            checks.require(option.name not in defaults, "is given twice")
            value = _read_value(context, option, node)
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, line {key_node.start_mark.line + 1}: {written:.80} {error}") from None
        defaults[option.name] = not value if f"--{key}" in option.secondary_opts else value
    return defaults


def _options_by_key(context: typer.Context) -> dict[str, Any]:
    """Return the command's options and arguments under their long names, such as `port` and `no-fallback`."""
    return {
        word.removeprefix("--").lower(): option
        for option in context.command.params
        if not option.is_eager
        for word in (*option.opts, *option.secondary_opts)
    }


def _read_pairs(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    import yaml

    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # Its own message shows the line, which may hold an API key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InvalidInputError(f"{path}{line}: this is not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid YAML: {error}") from None
    if root is None or root.tag == _NULL:
        return []
    checks.require(isinstance(root, yaml.MappingNode), f"{path} must hold lines of NAME: VALUE, such as port: 8000")
    return list(root.value)


def _read_value(context: typer.Context, option: Any, node: yaml.Node) -> Any:
    import yaml

    if not option.multiple:
        if isinstance(node, yaml.MappingNode) and option.name in _JSON_OPTIONS:
            return _as_json(node)
        text = _text(node)
        if option.metavar == "FILE":  # On the command line, the shell does this.
            text = os.path.expanduser(text)
        return _convert(context, option, text)
    if isinstance(node, yaml.MappingNode):
        checks.require("NAME=" in (option.metavar or ""), "takes a value or a list, and not a mapping")
        words = [f"{_text(name)}={_text(value)}" for name, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        words = [_text(item) for item in node.value]
    else:
        words = [_text(node)]
    checks.require(words or option.name != "api_key", "is empty: give a key, or remove the line")
    return _convert(context, option, words)


def _text(node: yaml.Node) -> str:
    checks.require(isinstance(node.value, str), "takes a single value here, and not a list or a mapping")
    # It is most likely a variable that was never set. Passing over it could leave a server without its key.
    checks.require(node.tag != _NULL, "has no value: give one, or remove the line")
    checks.require(node.tag.startswith("tag:yaml.org,"), "starts with !, which YAML takes for a tag: put it in quotes")
    # Taken as written, `api-key: ${KEY}` would give the server a key that anyone can guess.
    checks.require(not _VARIABLE.fullmatch(node.value), "names a variable, and none is expanded: write its value")
    return str(node.value)


def _as_json(node: yaml.Node) -> str:
    import yaml

    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InvalidInputError(f"must hold only what JSON can: {error}") from None


def _convert(context: typer.Context, option: Any, given: str | list[str]) -> Any:
    try:
        return option.process_value(context, given)
    except typer.BadParameter as error:
        raise InvalidInputError(f"has a wrong value: {error.message}") from None
