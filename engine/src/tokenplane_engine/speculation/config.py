"""The options of `speculative={...}`."""

import os
from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import InvalidInputError, checks
from tokenplane_engine.checkpoints.builder_config import MAX_TREE_SIZE

MAX_DEPTH = 32
MAX_BRANCHES = 64

TREE_METHODS = ("medusa", "eagle3", "redrafter")

_SHARED = ("method", "num_speculative_tokens", "adaptive")
# Each method's default depth, and its own options.
METHODS = {
    "ngram": (10, ("prompt_lookup_min", "prompt_lookup_max")),
    "draft": (6, ("model",)),
    "medusa": (MAX_DEPTH, ("model", "tree", "max_verify_tree_size")),
    "eagle3": (7, ("model", "branches", "max_draft_tree_size", "max_verify_tree_size")),
    "redrafter": (5, ("model", "branches", "max_verify_tree_size")),
}


def _is_tree(paths: Any) -> bool:
    def is_path(path: Any) -> bool:
        is_list = isinstance(path, list | tuple) and 0 < len(path) <= MAX_DEPTH
        return is_list and all(checks.is_integer(rank) and 0 <= rank < MAX_BRANCHES for rank in path)

    return isinstance(paths, list | tuple) and 0 < len(paths) <= MAX_TREE_SIZE and all(map(is_path, paths))


@attrs.frozen(kw_only=True)
class SpeculativeConfig:
    method: str
    model: Any = attrs.field(
        default=None,
        validator=checks.rule(
            lambda name: isinstance(name, str | os.PathLike), "a hub name or a folder", optional=True
        ),
    )
    num_speculative_tokens: int = attrs.field(validator=checks.integer(1, MAX_DEPTH))
    """The most levels that a draft has."""
    adaptive: bool = attrs.field(default=True, validator=checks.flag)
    """If not, every draft is as large as the limits allow."""
    prompt_lookup_min: int = attrs.field(default=2, validator=checks.integer(1, 64))
    prompt_lookup_max: int = attrs.field(default=6, validator=checks.integer(1, 64))
    tree: Any = attrs.field(
        default=None,
        validator=checks.rule(_is_tree, f"1 to {MAX_TREE_SIZE} lists of ranks below {MAX_BRANCHES}", optional=True),
    )
    branches: int | None = attrs.field(default=None, validator=checks.integer(1, MAX_BRANCHES, optional=True))
    """EAGLE's k, or ReDrafter's beams."""
    max_draft_tree_size: int = attrs.field(default=60, validator=checks.integer(1, MAX_TREE_SIZE))
    """The most nodes that EAGLE runs through its own layer."""
    max_verify_tree_size: int = attrs.field(default=60, validator=checks.integer(2, MAX_TREE_SIZE))
    """The most rows of one sequence that a step verifies. The sequence's last token is one of them."""


def read_speculative(given: Any) -> SpeculativeConfig | None:
    if given is None or isinstance(given, SpeculativeConfig):
        return given
    if not isinstance(given, Mapping):
        raise InvalidInputError(f'speculative must be a dict such as {{"method": "ngram"}}, not {given!r:.40}')
    if given == {"method": "none"}:
        return None
    method = given.get("method")
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidInputError(f"speculative: method must be one of {', '.join(METHODS)}, not {method!r:.40}")
    depth, own = METHODS[method]
    if unknown := [key for key in given if key not in (*_SHARED, *own)]:
        raise InvalidInputError(f"speculative: {method} takes {', '.join(_SHARED[1:] + own)}, but not {unknown[0]}")
    checks.require("model" not in own or given.get("model"), f"speculative: {method} needs a model")
    config = SpeculativeConfig(**{"num_speculative_tokens": depth, **given})
    checks.require(
        config.prompt_lookup_min <= config.prompt_lookup_max,
        f"prompt_lookup_min {config.prompt_lookup_min} is above prompt_lookup_max {config.prompt_lookup_max}",
    )
    return config
