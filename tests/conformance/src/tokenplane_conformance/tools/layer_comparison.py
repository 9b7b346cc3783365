"""`tokenplane compare --against transformers`: the first layer in which a model family differs from transformers."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import tokenplane as tp
from tokenplane import checks
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision
from tokenplane_conformance.tools.comparison import Comparison
from tokenplane_conformance.tools.comparison_progress import showing_progress
from tokenplane_conformance.tools.headings import where_it_ran
from tokenplane_conformance.tools.layer_outputs import run_engine
from tokenplane_conformance.tools.layer_verdict import judge_layers
from tokenplane_conformance.tools.router_ties import RouterWatcher
from tokenplane_engine.checkpoints.hub_cache import commit_of
from tokenplane_engine.checkpoints.source import find_engine, find_model, log_commit
from tokenplane_engine.models.description import read_description
from tokenplane_engine.models.loading import open_tokenizer, read_model
from tokenplane_engine.text.tokenizer import Tokenizer

# A row's relative error may be the floor plus this many roundings of the coarsest dtype in use.
_FLOOR, _ROUNDINGS = 1e-4, 32


def compare_with_transformers(
    model: str | os.PathLike[str],
    prompt: str | Sequence[int],
    *,
    backend: str | type[tp.Backend] = "auto",
    backend_options: Mapping[str, Any] | None = None,
    tensor_parallel_size: int | None = None,
    revision: str | None = None,
    max_tokens: int = 3,
    kv_cache_dtype: str | None = None,
    block_size: int | None = None,
) -> Comparison:
    """Two runs, of which only one is in memory at a time: the engine's, and then transformers' on the same tokens."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise tp.UnsupportedError(
            "--against transformers needs transformers and PyTorch: pip install transformers torch"
        )
    if find_engine(model):
        raise tp.UnsupportedError(
            f"transformers cannot read the engine folder {model}: compare the model that it is from"
        )
    from tokenplane_conformance.tools import transformers_run

    routers = RouterWatcher()
    with tp.open_device(
        backend, options=backend_options, tensor_parallel_size=tensor_parallel_size, extensions=[routers]
    ) as device:
        folder = find_model(model, revision=revision, check_config=read_description)
        log_commit(model, commit_of(folder))
        files, tokenizer = read_model(folder), open_tokenizer(folder)
        if folder.is_file() or any(tensor.format for tensor in files.tensors.values()):
            raise tp.UnsupportedError(
                f"--against transformers compares a checkpoint of float weights, and {model} is a GGUF file or is "
                "quantised: compare the model that it is from"
            )
        transformers_run.check_model_type(folder)
        capabilities = device.capabilities
        if kv_cache_dtype is None and "float32" in capabilities.kv_dtypes:
            kv_cache_dtype = "float32"  # The less is lost to rounding, the smaller the faults that show.
        tokens = _prompt_tokens(prompt, tokenizer, files.description.vocab_size)
        with showing_progress(f"run 1 of 2, on {device.name}"):
            options: dict[str, Any] = {"kv_cache_dtype": kv_cache_dtype, "block_size": block_size}
            run = run_engine(device, files, tokenizer, tokens, max_tokens=max_tokens, **options)
    with showing_progress("run 2 of 2, in transformers"):
        theirs = transformers_run.run_transformers(folder, run.tokens, run.outputs)
    if files.vocab_map is not None:
        theirs = attrs.evolve(theirs, logits=theirs.logits[:, files.vocab_map])

    allowed = _FLOOR + _ROUNDINGS * _roundoff(capabilities, run.kv_cache_dtype)
    precision = Precision.of(capabilities)
    header = [
        f"{'backend':12}{device.name}, run on {where_it_ran(capabilities)}: {precision}, {run.kv_cache_dtype} cache",
        f"{'against':12}transformers {transformers_run.VERSION} in float32, with the engine's input to each layer",
        f"{'positions':12}{len(tokens)} in prefill and {len(run.tokens) - len(tokens)} in decode",
        f"{'allowed':12}a relative error of {allowed:.1e} at each position",
    ]
    verdict = judge_layers(run.outputs, theirs, routers.routes(), allowed)
    return attrs.evolve(verdict, lines=[*header, *verdict.lines])


def _prompt_tokens(prompt: str | Sequence[int], tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """A tiny random model may have no tokenizer. The text's bytes are then its tokens."""
    if not isinstance(prompt, str):
        tokens = list(prompt)
    elif tokenizer.size:
        tokens = tokenizer.encode(prompt)
    else:
        tokens = [byte % vocab_size for byte in prompt.encode(errors="replace")]
    checks.require(tokens, "the prompt is empty")
    checks.require(max(tokens) < vocab_size, f"the prompt has the token {max(tokens)}, but vocab_size is {vocab_size}")
    return tokens


def _roundoff(capabilities: tp.Capabilities, kv_cache_dtype: str) -> float:
    """Return the relative error of the coarsest format that a layer's numbers pass through."""
    dtypes = [capabilities.activation_dtype, capabilities.accumulation_dtype, kv_cache_dtype]
    if "float32" not in capabilities.weight_dtypes:
        dtypes.append(capabilities.weight_dtypes[0])
    packed = [2.0 ** (1 - bits) for bits in (capabilities.weight_bits, capabilities.kv_bits) if bits]
    return max([*packed, *(ROUNDOFF[dtype] for dtype in dtypes)])
