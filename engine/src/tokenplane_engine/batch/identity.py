"""All that decides a job's output, so that a run with any of it changed does not go on with that output."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs

from tokenplane import InvalidInputError, find_backend
from tokenplane_engine.adapters.peft import CONFIG, WEIGHTS
from tokenplane_engine.api.service import ServiceConfig
from tokenplane_engine.loading.source import find_files, find_model

FREE_SETTINGS = frozenset({
    "threads", "fallback", "block_size", "num_blocks", "kv_cache_memory_bytes", "max_num_seqs",
    "max_num_batched_tokens", "enable_prefix_caching", "trace", "l2_policy", "max_lora_rank", "speculative",
})  # fmt: skip
"""These decide speed and memory. Any other setting, and so any new one, is taken to change the output."""

_MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "additional_chat_templates/*.jinja")
_SHA256 = re.compile("[0-9a-f]{64}")


@attrs.frozen(kw_only=True)
class Identity:
    """Every field is plain JSON. Files stand as their SHA-256, so they may move."""

    input: str = attrs.field(validator=attrs.validators.instance_of(str))
    files: dict[str, str] = attrs.field(validator=attrs.validators.instance_of(dict))
    settings: dict[str, Any] = attrs.field(validator=attrs.validators.instance_of(dict))

    @property
    def job(self) -> str:
        """A short name for it."""
        return hashlib.sha256(json.dumps(attrs.asdict(self), sort_keys=True).encode()).hexdigest()[:16]

    def differences(self, earlier: "Identity") -> Iterator[str]:
        if self.input != earlier.input:
            yield "another input"
        if changed := changed_keys(self.files, earlier.files):
            yield f"another model (it differs in {', '.join(changed[:3])}{' and more' * (len(changed) > 3)})"
        for name in changed_keys(self.settings, earlier.settings):
            yield f"{name} {json.dumps(earlier.settings.get(name))}, not {json.dumps(self.settings.get(name))}"


def name_backend(config: ServiceConfig) -> ServiceConfig:
    """With the backend that "auto" takes on this machine in its place."""
    name, colon, index = config.settings.get("backend", "auto").partition(":")
    name = find_backend(name).name if name == "auto" else name
    return attrs.evolve(config, settings={**config.settings, "backend": name + colon + index})


def identify(input_digest: str, config: ServiceConfig, own_files: Collection[Path]) -> Identity:
    """`config` names its backend, and not "auto". The job's `own_files` may lie in the model's folder."""
    settings = {name: value for name, value in config.settings.items() if name not in FREE_SETTINGS}
    settings["backend"] = settings["backend"].partition(":")[0]
    settings["served_model_name"] = config.name or config.model
    # What is not set is left out, so that a release with a new setting can resume an older one's job.
    given = json.loads(json.dumps({name: value for name, value in settings.items() if value not in (None, [], {})}))
    return Identity(input=input_digest, files=digest_files(config, own_files), settings=given)


def digest_files(config: ServiceConfig, ignored: Collection[Path]) -> dict[str, str]:
    """The digest of each file of the model and of its adapters."""
    folder = find_model(config.model)
    paths = {str(path.relative_to(folder)): path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    for name, source in config.adapters.items():
        adapter = find_files(source, "adapter", (CONFIG, WEIGHTS))
        paths |= {f"{name}:{file}": adapter / file for file in (CONFIG, WEIGHTS)}
    return {
        name: _digest(real)
        for name, path in sorted(paths.items())
        if (real := Path(os.path.realpath(path))) not in ignored and real.is_file()
    }


def changed_keys(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def _digest(path: Path) -> str:
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # The hub's cache names large files so.
        return path.name
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
