"""Runs llama.cpp: its converter from the source package, and its quantiser and its models through llama-cpp-python."""

import ctypes
import functools
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.published import converter_files


@functools.cache
def _library():
    """It is imported late, because the tests that use it are collected where it is not installed."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return llama_cpp


def convert(jobs):
    """Convert models in one process. A job has a `folder`, an `out` file and a `file_type`, such as "ALL_F32".

    `tiny` says that it has the byte tokenizer. Other keys are options of the converter, such as `fuse_qkv`.
    """
    program = Path(__file__).with_name("llama_cpp_converter.py")
    done = subprocess.run(
        [sys.executable, program],
        env=os.environ | {"PYTHONPATH": str(converter_files())},
        input=json.dumps(jobs, default=str),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def quantize(source, out, name, *, pure=False):
    """`name` is one such as "Q4_K_M". With `pure`, every matrix gets its main type."""
    llama_cpp = _library()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    settings.pure = pure
    settings.nthread = 1 if source.stat().st_size < 1e8 else os.cpu_count()
    failed = llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(settings))
    assert not failed, f"llama.cpp could not quantise {source}"
    return out


def llama_cpp_logprobs(path, ids):
    """[positions, vocabulary] for a tiny model, with a float32 cache."""
    model = _library().Llama(
        str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, type_k=0, type_v=0, flash_attn=False,
        verbose=False,
    )  # fmt: skip
    model.eval(ids)
    logits = model.scores[: len(ids)].astype(np.float64)
    model.close()
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
