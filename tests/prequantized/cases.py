"""The checkpoints that the real tools make, and the format that each one's matrices must come in."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.tiny_families import TINY, save_family
from tests.support.tiny_models import random_tokens, save_model

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "vocab_size": 288}
_EXPERTS = {"moe_intermediate_size": 64}
SOURCES = {
    "llama": {},
    "llama/biases": {"attention_bias": True},
    "phi3": {},
    "gpt2": {},
    "qwen3_moe": _EXPERTS,
    "mixtral": {},
    "qwen3_5_text": {"linear_value_head_dim": 32, "linear_key_head_dim": 32},
    "deepseek_v3": _EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32},
}
_SETTINGS = {
    "GPTQMODEL_CPU_WORKERS": "2",  # It cannot start with the 1 that it picks on two cores.
    "TORCHDYNAMO_DISABLE": "1",  # Compiling takes longer than all the rest.
}


class Case(NamedTuple):
    tool: str
    options: dict
    expected: dict
    """Fields that the format of the last matrix of the last layer must have."""
    source: str = "llama"
    environment: str = "quantizers"


def awq(group, source="llama", **more):
    options = {"w_bit": 4, "q_group_size": group, "zero_point": True, "version": "GEMM"} | more
    return Case("autoawq", options, {"bits": 4, "group_size": group, "zero_points": True}, source, "old-quantizers")


def gptq(source="llama", expected=(), **changes):
    options = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False, "act_group_aware": False} | changes
    usual = {"bits": options["bits"], "group_size": options["group_size"], "zero_points": not options["sym"]}
    return Case("gptqmodel", options, usual | {"column_orders": int(options["desc_act"])} | dict(expected), source)


def group(targets=("Linear",), **weights):
    return {
        "targets": targets,
        "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights,
    }


def compressed(expected, *groups, source="llama", old=False, **options):
    if groups:
        options["config_groups"] = {f"group_{index}": one for index, one in enumerate(groups)}
    else:
        options["targets"] = "Linear"
    return Case("llmcompressor", options, expected, source, "old-quantizers" if old else "quantizers")


_CHANNEL = {"strategy": "channel", "group_size": None}
_FP8_BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "group_size": None}
_ROUTERS = ["lm_head", "re:.*gate$"]
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}

CASES = {
    "awq": awq(32),
    "awq-biases": awq(64, "llama/biases", modules_to_not_convert=["k_proj"]),
    "awq-phi3": awq(32, "phi3"),
    "awq-mixtral": awq(32, "mixtral"),
    "gptq": gptq(),
    "gptq-desc_act": gptq(desc_act=True),
    "gptq-static_groups": gptq(desc_act=True, static_groups=True, expected={"column_orders": 0}),
    "gptq-partial_group": gptq(desc_act=True, group_size=128, sym=False, expected={"group_size": 64}),
    "gptq-rows": gptq(desc_act=True, group_size=-1, expected={"group_size": 192, "column_orders": 0}),
    **{f"gptq-{bits}": gptq(bits=bits) for bits in (2, 3, 8)},
    **{f"gptq-{bits}-asym": gptq(bits=bits, sym=False) for bits in (2, 3, 4, 8)},
    **{f"gptq_v2-{bits}-asym": gptq(bits=bits, sym=False, format="gptq_v2") for bits in (3, 4)},
    "gptq-dynamic": gptq(
        dynamic={r"-:.*\.0\.self_attn": {}, r"+:.*down_proj": {"bits": 8, "group_size": 64, "sym": False}},
        expected={"bits": 8, "group_size": 64, "zero_points": True},
    ),
    "gptq-lm_head": gptq(lm_head=True),
    "gptq-phi3": gptq("phi3", desc_act=True),
    "gptq-gpt2": gptq("gpt2", desc_act=True),
    "gptq-qwen3_moe": gptq("qwen3_moe", desc_act=True, expected={"column_orders": 6}),
    "gptq-deepseek_v3": gptq("deepseek_v3", sym=False),
    "gptq-qwen3_5": gptq("qwen3_5_text", desc_act=True),
    "int4": compressed({"bits": 4, "group_size": 32, "scale_dtype": "bfloat16", "zero_points": False}, group()),
    "int4-asym": compressed({"zero_points": True, "scale_dtype": "float16"}, group(symmetric=False), dtype="float16"),
    "int3-asym": compressed({"bits": 3, "zero_points": True}, group(num_bits=3, symmetric=False)),
    "int5": compressed({"bits": 5}, group(num_bits=5)),
    "int8-channel": compressed({"bits": 8, "group_size": 192}, group(num_bits=8, **_CHANNEL)),
    "int8-tensor": compressed(
        {"bits": 8, "zero_points": True}, group(num_bits=8, strategy="tensor", group_size=None, symmetric=False)
    ),
    "w8a8": compressed({"bits": 8, "group_size": 192}, scheme="W8A8"),
    "embedding": compressed({"bits": 4}, group(["Linear", "Embedding"]), ignore=[]),
    "groups": compressed(
        {"bits": 8, "zero_points": True, "group_size": 192},
        group(["re:.*down_proj"], num_bits=8, symmetric=False, **_CHANNEL),
        group(["re:.*(gate|up)_proj"]),
        group(["re:.*self_attn.*_proj"], type="float", num_bits=8, **_CHANNEL),
        ignore=["re:.*0.self_attn.*"],
    ),
    "fp8-tensor": compressed({"float8": True, "group_size": 192}, scheme="FP8", calibrate=True),
    "fp8-channel": compressed({"float8": True, "group_size": 192}, scheme="FP8_DYNAMIC"),
    "fp8-partial_blocks": compressed({"float8": True, "group_size": 64}, scheme="FP8_BLOCK"),
    "mxfp8": compressed({"float8": True, "group_size": 32}, scheme="MXFP8A16"),
    "mxfp4": compressed({"feature": "codebook", "group_size": 32}, scheme="MXFP4A16"),
    "nvfp4": compressed({"feature": "codebook", "group_size": 16}, scheme="NVFP4A16"),
    "int4-qwen3_moe": compressed({"bits": 4}, group(), source="qwen3_moe", ignore=_ROUTERS),
    "fp8-deepseek_v3": compressed(
        {"float8": True}, group(block_structure=[64, 64], **_FP8_BLOCKS), source="deepseek_v3", ignore=_ROUTERS
    ),
    "old-actorder": compressed({"column_orders": 1}, group(actorder="group"), gptq=True, actorder="group", old=True),
    "old-int4-asym": compressed({"zero_points": True}, group(symmetric=False), old=True),
    "old-fp8": compressed({"float8": True}, scheme="FP8", calibrate=True, kv_cache_scheme=_FP8_CACHE, old=True),
}  # fmt: skip


def save_source(folder, name):
    save = save_family if name in TINY else save_model
    return save(folder, name.partition("/")[0], dtype=torch.float16, **SIZES | SOURCES[name])


def make_tiny(root, names):
    """Make the cases of those names, each in `root / name`."""
    sources = {name: save_source(root / "sources" / name, name) for name in {CASES[name].source for name in names}}
    samples = [random_tokens(128, seed) for seed in range(4)]
    run_tools(root, {name: CASES[name] for name in names}, sources, samples)


def run_tools(root, cases, sources, samples):
    """A tool is slow to start, so all of its jobs share a process."""
    for environment, tool in sorted({(case.environment, case.tool) for case in cases.values()}):
        python = Path(f"{sys.prefix}-{environment}/bin/python")
        assert python.exists(), f"{python} is missing: `make test-prequantized` installs it"
        jobs = [
            {
                "tool": tool,
                "options": case.options,
                "source": sources[case.source],
                "folder": root / name,
                "samples": samples,
            }
            for name, case in cases.items()
            if (case.environment, case.tool) == (environment, tool)
        ]
        (root / "jobs.json").write_text(json.dumps(jobs, default=str))
        command = [python, Path(__file__).with_name("tools.py"), root / "jobs.json"]
        done = subprocess.run(command, cwd=root, env=os.environ | _SETTINGS, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]


def made(root, name):
    """Return a case's quantised folder, and the one with its floats."""
    error = root / name / "error.txt"
    assert not error.exists(), error.read_text()
    return root / name / "quantized", root / name / "floats"
