"""Records all that decides a job's output, so that a job is not resumed with any of it changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from tokenplane import find_backend
from tokenplane_engine.checkpoints.layout import PICTURE_FILES
from tokenplane_engine.frontends.batch.files import DigestedFile
from tokenplane_engine.frontends.service import ServiceConfig
from tokenplane_engine.text.template_files import read_given_template

FREE_SETTINGS = frozenset({
    "threads", "fallback", "block_size", "num_blocks", "kv_cache_memory_bytes", "max_num_seqs",
    "max_num_batched_tokens", "enable_prefix_caching", "trace", "l2_policy", "max_lora_rank", "speculative",
})  # fmt: skip
"""These decide speed and memory. Any other setting, and so any new one, is taken to change the output."""

_COMPARED_BY_FILES = frozenset({"revision"})
"""A revision is told by the hashes of its files. A branch that has moved keeps its name, and a commit has several."""

_LATER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", *PICTURE_FILES)
"""Earlier releases did not read or download these. Their job files may not list them, and then they are not compared.
Later job files list all of them, with an empty digest for one that is absent."""


@attrs.frozen(kw_only=True)
class Identity:
    """A job's input, model and settings, as plain JSON. A file is known by its SHA-256, so it may move."""

    input: str = attrs.field(validator=attrs.validators.instance_of(str))
    files: dict[str, str] = attrs.field(validator=attrs.validators.instance_of(dict))
    settings: dict[str, Any] = attrs.field(validator=attrs.validators.instance_of(dict))

    @property
    def job(self) -> str:
        """A short name for the job."""
        return hashlib.sha256(json.dumps(attrs.asdict(self), sort_keys=True).encode()).hexdigest()[:16]

    def differences(self, earlier: "Identity") -> Iterator[str]:
        """Yield a phrase for each way in which the job was begun differently."""
        if self.input != earlier.input:
            yield "another input"
        unlisted = [name for name in _LATER_FILES if name not in earlier.files]
        if changed := [name for name in _changed_keys(self.files, earlier.files) if name not in unlisted]:
            names = ", ".join(changed[:3])
            if len(changed) > 3:
                names += " and more"
            yield f"another model (it differs in {names})"
        for name in _changed_keys(self.settings, earlier.settings):
            yield f"{name} {json.dumps(earlier.settings.get(name))}, not {json.dumps(self.settings.get(name))}"


def name_backend(config: ServiceConfig) -> ServiceConfig:
    """Replace the backend "auto" with the one that it chooses on this machine."""
    name, colon, index = config.settings.get("backend", "auto").partition(":")
    if name == "auto":
        name = find_backend(name).name
    return attrs.evolve(config, settings={**config.settings, "backend": name + colon + index})


def identify(input_digest: str, config: ServiceConfig, files: Mapping[str, DigestedFile]) -> Identity:
    """Return a job's identity. `config` must have been through `name_backend`."""
    left_out = FREE_SETTINGS | _COMPARED_BY_FILES
    settings = {name: value for name, value in config.settings.items() if name not in left_out}
    settings["backend"] = settings["backend"].partition(":")[0]
    if template := settings.get("chat_template"):  # Like the model, it is known by its contents.
        settings["chat_template"] = "sha256:" + hashlib.sha256(read_given_template(template).encode()).hexdigest()
    settings["served_model_name"] = config.name or config.model
    settings["side_models"] = [
        [side.name, side.task, (side.backend or settings["backend"]).partition(":")[0]] for side in config.side_models
    ]
    if settings.get("runner") == "auto":
        del settings["runner"]
    # What is not set is left out, so that a release with a new setting can resume an older one's job.
    given = json.loads(json.dumps({name: value for name, value in settings.items() if value not in (None, [], {})}))
    digests = dict.fromkeys(_LATER_FILES, "") | {name: file.digest for name, file in files.items()}
    return Identity(input=input_digest, files=digests, settings=given)


def _changed_keys(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))
