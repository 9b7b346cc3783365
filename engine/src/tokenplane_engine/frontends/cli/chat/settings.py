"""Shows and changes the sampling settings, for `/set`."""

import json
import re
from contextlib import suppress
from typing import Any

import attrs

from tokenplane import InvalidInputError, TokenplaneError, checks
from tokenplane_engine.frontends.cli.options import SAMPLING_NAMES, parse_schema
from tokenplane_engine.params import SamplingParams

DEFAULT = "default"
"""The value that resets a setting."""

_MEANING_OF_NONE = {"max_tokens": "until it stops", "seed": "random", "json_schema": "none"}


def split(argument: str) -> tuple[str, str]:
    """Split `NAME VALUE` or `NAME=VALUE`. The name may be spelled as its option is, and the value may be empty."""
    given, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
    name = given.lstrip("-").replace("-", "_")
    checks.require(name in SAMPLING_NAMES, f"unknown setting {given!r:.40}: /set lists them")
    return name, "".join(value)


def describe(params: SamplingParams, name: str) -> str:
    """Return a line with a setting's name and value."""
    value = getattr(params, name)
    if value is None:
        shown = f"{DEFAULT} ({_MEANING_OF_NONE.get(name, 'from the model')})"
    else:
        shown = json.dumps(value, ensure_ascii=False)
    return f"{name:20}{shown}"


def change(params: SamplingParams, name: str, text: str) -> SamplingParams:
    """Return `params` with one setting read from `text`, or raise if the result is not valid."""
    return attrs.evolve(params, **{name: _parse(name, text)})


def _parse(name: str, text: str) -> Any:
    if text == DEFAULT:
        return getattr(SamplingParams(), name)
    if name == "json_schema":
        try:
            return parse_schema(text)
        except TokenplaneError as error:  # A file that cannot be read must not end the chat.
            raise InvalidInputError(str(error)) from None
    if name == "stop" and not text.startswith(("[", '"')):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError):
        return float(text)  # Such as .5, which is not JSON.
    return text
