"""A model whose tensors are known by their shapes and dtypes, and whose weights need not have been downloaded."""

from typing import Any, NoReturn

from tokenplane import DTYPES, FLOAT_DTYPES
from tokenplane_engine.checkpoints.safetensors_reader import weight_files
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.inspection.stated_formats import stated_formats
from tokenplane_engine.models.description import read_description
from tokenplane_engine.models.gguf_folder import GgufFolder, ModelFolder
from tokenplane_engine.models.loading import ModelFiles, read_model


def read_without_weights(folder: ModelFolder) -> ModelFiles:
    """Check a model's folder. If it lacks the weights, they are taken to be as `config.json` describes them."""
    if isinstance(folder, GgufFolder) or all(path.exists() for path in weight_files(folder)):
        return read_model(folder)
    model = read_description(folder)
    raw = read_json(folder / "config.json")
    dtype = _stated_dtype(raw)
    shapes = model.tensor_shapes
    tensors = {name: Weight(shape=shape, dtype=DTYPES[dtype], load=_absent) for name, shape in shapes.items()}
    for name, format in stated_formats(raw, model, dtype).items():
        tensors[name] = Weight.quantized(format, shapes[name], _absent)
    if model.tied_embeddings and tensors[HEAD].shape == tensors[EMBEDDING].shape:
        tensors[HEAD] = tensors[EMBEDDING]
    return ModelFiles(folder=folder, description=model, tensors=tensors, vocab_map=None)


def _stated_dtype(raw: dict[str, Any]) -> str:
    """Return the checkpoint's dtype by its `config.json`. One that states none is from when float32 was the rule."""
    for keys in (raw, raw.get("text_config")):
        for key in ("dtype", "torch_dtype"):
            if isinstance(keys, dict) and keys.get(key) in FLOAT_DTYPES:
                return str(keys[key])
    return "float32"


def _absent() -> NoReturn:
    raise AssertionError("a dry run reads no weight")
