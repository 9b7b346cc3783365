"""Runs the real quantisers. This is a script for their own environments, and its argument is a JSON list of jobs.

A job writes two folders. `quantized` is what the tool saves. `floats` is the same model with each quantised matrix as
the tool decodes it from those files, in float32.
"""

import json
import shutil
import sys
import traceback
from pathlib import Path

import safetensors.torch
import torch
import transformers

TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
PARTS = ("qweight", "qzeros", "scales", "g_idx", "input_", "output_", "weight_", "k_scale", "v_scale")


def tokenizer_of(source):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    tokenizer.pad_token = tokenizer.eos_token = tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def stored(folder):
    return {
        name: one for path in folder.glob("*.safetensors") for name, one in safetensors.torch.load_file(path).items()
    }


def autoawq(source, target, samples, options):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype=torch.float32, device_map="cpu")
    # Its search restores the weights from `state_dict()`, moved to the CPU. That is a copy only if they are on a GPU.
    hooks = [module.register_state_dict_post_hook(_copy_tensors) for module in model.model.modules()]
    clip = options.pop("apply_clip", True)
    model.quantize(
        tokenizer_of(source), options, calib_data=samples, max_calib_seq_len=len(samples[0]), apply_clip=clip
    )
    for hook in hooks:
        hook.remove()
    model.model.half()
    model.save_quantized(str(target))
    tensors = stored(target)
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    return {
        module: dequantize_gemm(
            tensors[f"{module}.qweight"],
            tensors[f"{module}.qzeros"],
            tensors[f"{module}.scales"].float(),
            4,
            options["q_group_size"],
        ).T
        for module in modules
    }


def _copy_tensors(module, state, prefix, metadata):
    if not prefix:
        state.update({name: tensor.clone() for name, tensor in state.items()})


def gptqmodel(source, target, samples, options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear

    config = QuantizeConfig(offload_to_disk=False, pack_impl="original", **options)
    model = GPTQModel.load(str(source), config, device="cpu", dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples], backend=BACKEND.TORCH)
    model.save(str(target))
    loaded = GPTQModel.load(str(target), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    matrices = {}
    for name, module in loaded.named_modules():
        if isinstance(module, BaseQuantLinear):
            module.scales = module.scales.float()
            matrices[name] = module.dequantize_weight().T
    return matrices


def llmcompressor(source, target, samples, options):
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    modifier = GPTQModifier if options.pop("gptq", False) else QuantizationModifier
    data = {"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]}
    calibration = {"dataset": datasets.Dataset.from_dict(data), "num_calibration_samples": len(samples)}
    if not options.pop("calibrate", modifier is GPTQModifier):
        calibration = {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=options.pop("dtype", "bfloat16"))
    oneshot(
        model=model, processor=tokenizer_of(source), recipe=modifier(**{"ignore": ["lm_head"]} | options), **calibration
    )
    model.save_pretrained(target, save_compressed=True)
    return _decompressed(model, stored(target))


def _decompressed(model, tensors):
    """Decode each matrix from its stored tensors, with the scheme that the tool gave its module."""
    from compressed_tensors.compressors import BaseCompressor

    matrices = {}
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme and scheme.weights:
            parts = {key.removeprefix(f"{name}."): one for key, one in tensors.items() if key.startswith(f"{name}.")}
            if parts["weight_scale"].itemsize == 2:
                parts["weight_scale"] = parts["weight_scale"].float()
            compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
            if hasattr(compressor, "decompress_weight"):
                matrices[name] = compressor().decompress_weight(parts, scheme.weights)
            elif "weight_global_scale" in parts:
                matrices[name] = _nvfp4_in_float32(parts, scheme.weights)
            else:
                matrices[name] = compressor.decompress(parts, scheme)["weight"]
    return matrices


def _nvfp4_in_float32(parts, arguments):
    """The two steps of the tool's `decompress`, which itself rounds the result to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    rows, pairs = parts["weight_packed"].shape
    levels = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs, torch.float32)
    return dequantize(levels, parts["weight_scale"].float(), args=arguments, global_scale=parts["weight_global_scale"])


def write_floats(quantized, folder, matrices):
    tensors = {name: one for name, one in stored(quantized).items() if not is_part(name)}
    tensors |= {f"{module}.weight": matrix for module, matrix in matrices.items()}
    config = json.loads((quantized / "config.json").read_text())
    if config["model_type"] == "gpt2":  # Its float matrices are stored transposed.
        tensors |= {f"{module}.weight": matrix.T for module, matrix in matrices.items()}
    if config["model_type"] == "phi3":  # GPTQModel cuts a matrix in two, and transformers needs it whole.
        for gate in [name for name in tensors if "gate_proj" in name]:
            halves = tensors.pop(gate), tensors.pop(gate.replace("gate_proj", "up_proj"))
            tensors[gate.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
    del config["quantization_config"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    floats = {name: one.detach().float().contiguous() for name, one in tensors.items()}
    safetensors.torch.save_file(floats, folder / "model.safetensors", {"format": "pt"})


def is_part(name):
    return name.rpartition(".")[2].startswith(PARTS)


def run(job):
    source, folder = Path(job["source"]), Path(job["folder"])
    torch.manual_seed(0)
    tool = {"autoawq": autoawq, "gptqmodel": gptqmodel, "llmcompressor": llmcompressor}[job["tool"]]
    matrices = tool(source, folder / "quantized", job["samples"], job["options"])
    write_floats(folder / "quantized", folder / "floats", matrices)
    for name in TEXT_FILES:
        for target in ("quantized", "floats"):
            (folder / target / name).unlink(missing_ok=True)
            if (source / name).exists():
                shutil.copyfile(source / name, folder / target / name)


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        Path(job["folder"]).mkdir(parents=True, exist_ok=True)
        try:
            run(job)
        except Exception:  # Only this job's tests are to fail.
            (Path(job["folder"]) / "error.txt").write_text(traceback.format_exc())
