"""The names of the files in a model's folder, and the checks that need only those names."""

import fnmatch
from collections.abc import Collection, Sequence
from pathlib import Path

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf.names import describe_choices, list_models
from tokenplane_engine.checkpoints.safetensors_reader import INDEX, SINGLE

TEXT_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
"""The files that a model may have beside its configuration and its weights."""

PICTURE_FILES = ("preprocessor_config.json", "processor_config.json")
"""These say how pictures are prepared, for a model with a vision tower."""

GRAPHS = ("model.onnx", "onnx/model.onnx")
"""Where a folder may keep an ONNX graph. The second is the hub's custom."""

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
_REFUSED_FORMATS = {
    (".gguf",): "a GGUF file that only goes with a model, such as an mmproj",
    ("adapter_config.json",): "a PEFT adapter, not a whole model",
    _PICKLE_SUFFIXES: "pickled weights, which can run code",
}


def list_ggufs(folder: Path) -> list[str]:
    """Return the GGUF files in a folder and two levels below it, as the hub would name them."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(f"{pattern}.[gG][gG][uU][fF]"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def has_safetensors(names: Collection[str]) -> bool:
    return SINGLE in names or INDEX in names


def has_only_onnx(names: Collection[str]) -> bool:
    """Whether the files are an ONNX export with no checkpoint beside it."""
    return not has_safetensors(names) and any(graph in names for graph in GRAPHS)


def check_weight_format(model: str, names: Collection[str]) -> None:
    """Refuse a folder whose weights are not safetensors, and say what to give in its place."""
    if has_safetensors(names):
        if "adapter_config.json" in names:  # transformers would apply that adapter to the model.
            raise UnsupportedError(
                f"{model} holds adapter_config.json beside a whole model: move the adapter's files to a folder of "
                "their own, and give that as lora if the weights do not include it"
            )
        return
    if list_models(names):
        raise InvalidInputError(f"{model} holds GGUF files: {describe_choices(model, names)}")
    if any(name.endswith(".onnx") for name in names):
        raise UnsupportedError(f"{model} holds an ONNX graph: give `tokenplane build` its folder, and run that engine")
    for suffixes, description in _REFUSED_FORMATS.items():
        if any(name.endswith(suffixes) for name in names):
            raise UnsupportedError(f"{model} holds {description}: use a checkpoint with {SINGLE} or {INDEX}")


def require_files(owner: str, names: Collection[str], patterns: Sequence[str]) -> None:
    """Check that each pattern matches one of `names`. `owner` is what an error calls the folder."""
    for pattern in patterns:
        if fnmatch.filter(names, pattern):
            continue
        if pattern.endswith(".safetensors") and any(name.endswith(_PICKLE_SUFFIXES) for name in names):
            raise UnsupportedError(f"{owner} holds pickled weights, which can run code: save them as {pattern}")
        raise InvalidInputError(f"{owner} has no {pattern}")
