"""Runs a checkpoint in transformers, with the engine's input to each layer. Only this module imports PyTorch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenplane import Array, TokenplaneError, UnsupportedError
from tokenplane_conformance.tools.layer_outputs import LayerOutputs
from tokenplane_engine.files import read_json

VERSION = transformers.__version__


def check_model_type(folder: Path) -> None:
    """Refuse a model that transformers could only run with the code in its folder."""
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {VERSION} has no model_type {model_type!r:.60}, and a model's own code is never run: "
            "upgrade transformers, or register the model's classes with it where the family is defined"
        )


def run_transformers(folder: Path, tokens: Sequence[int], ours: LayerOutputs) -> LayerOutputs:
    """Run `tokens` in float32. Each layer's output is kept, and then replaced with the one in `ours`.

    So every layer gets the input that it got in the engine, and no layer is blamed for an earlier one's error.
    """
    model = _load(folder)
    layers = _decoder_layers(model, len(ours.layers))
    found: dict[object, Array] = {}
    modules: list[dict[str, Array]] = [{} for _ in layers]

    def swap_input(_: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        theirs = args[0] if args else keywords["hidden_states"]
        found["embedding"] = _rows(theirs)
        hidden = _tensor_like(theirs, ours.embedding)
        return ((hidden, *args[1:]), keywords) if args else (args, keywords | {"hidden_states": hidden})

    def swap_output(index: int, _: object, __: object, output: Any) -> Any:
        found[index] = _rows(_first(output))
        hidden = _tensor_like(_first(output), ours.layers[index])
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def keep_module_output(index: int, name: str, _: object, __: object, output: Any) -> None:
        if isinstance(_first(output), torch.Tensor):
            modules[index][name] = _rows(_first(output))

    def keep_head_input(_: object, args: tuple[Any, ...]) -> None:
        found["final_norm"] = _rows(args[0])

    layers[0].register_forward_pre_hook(swap_input, with_kwargs=True)
    for index, layer in enumerate(layers):
        layer.register_forward_hook(partial(swap_output, index))
        for name, module in layer.named_children():
            module.register_forward_hook(partial(keep_module_output, index, name))
    model.get_output_embeddings().register_forward_pre_hook(keep_head_input)
    try:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits
    except Exception as error:
        raise _failure("run", folder, error) from error
    if not found.keys() >= {"embedding", "final_norm", *range(len(layers))}:
        raise UnsupportedError(f"{type(model).__name__} does not call each of its layers, so they cannot be compared")
    return LayerOutputs(
        embedding=found["embedding"],
        layers=[found[index] for index in range(len(layers))],
        modules=modules,
        final_norm=found["final_norm"],
        logits=_rows(logits),
    )


def _load(folder: Path) -> Any:
    safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **safely)
        has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        # Only eager attention has every feature, such as a softcap.
        return loader.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", use_safetensors=True, **safely
        )
    except Exception as error:
        raise _failure("load", folder, error) from error


def _decoder_layers(model: Any, count: int) -> list[Any]:
    """Return the language model's layers: the list of modules that holds the most weights."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    layers = max(lists, key=lambda found: sum(tensor.numel() for tensor in found.parameters()), default=())
    if len(layers) != count:
        raise UnsupportedError(f"the family has {count} layers, but {type(model).__name__} has {len(layers)}")
    return list(layers)


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _rows(tensor: torch.Tensor) -> Array:
    """Copy a batch of one sequence to [positions, width]. The model may change the tensor in place afterwards."""
    return tensor.reshape(-1, tensor.shape[-1]).numpy().copy()


def _tensor_like(theirs: torch.Tensor, rows: Array) -> torch.Tensor:
    if theirs.shape[-2:] != rows.shape or theirs.numel() != rows.size:
        raise UnsupportedError(
            f"the hidden state has the shape {list(rows.shape)}, but {list(theirs.shape)} in transformers"
        )
    return torch.tensor(rows).reshape(theirs.shape)


def _failure(action: str, folder: Path, error: Exception) -> TokenplaneError:
    return TokenplaneError(f"transformers {VERSION} could not {action} {folder}: {type(error).__name__}: {error}")
