"""What is exported comes back as the checkpoint that it was."""

import json
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.building.onnx.graphs import edited, fused, move_data_out, nodes
from tests.engine.building.onnx.models import assert_same_model, assert_same_weights
from tests.support.tiny_models import TEMPLATE, edit_json, greedy, oracle, oracle_logprobs, random_tokens, tokens_of
from tokenplane import OutOfMemoryError, TokenplaneError, inspect_backend
from tokenplane_engine import LLM
from tokenplane_engine.building.onnx import conversion, import_onnx, probe
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.portable import portable_graph


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_traced_model_comes_back_whole(name, source, traced, imported):
    staging = imported(traced(name))
    assert_same_weights(staging, source(name))
    assert json.loads((staging / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert (staging / "tokenizer.json").read_bytes() == (source(name) / "tokenizer.json").read_bytes()


def test_half_precision_with_the_embedding_outside(source, traced, imported):
    folder = traced("mistral", dtype="float16", attention="eager", embeds=True)
    assert_same_weights(imported(folder), source("mistral"), np.float16)
    table = load_file(folder / "embedding.safetensors")["embedding"]
    for content, cause in (({"table": table}, "no tensor named embedding"), ({"embedding": table[1:]}, r"\[257, 96\]")):
        save_file(content, folder / "embedding.safetensors")
        with pytest.raises(TokenplaneError, match=cause):
            imported(folder)
    (folder / "embedding.safetensors").unlink()
    with pytest.raises(TokenplaneError, match=r"takes embeddings.*embedding\.safetensors"):
        imported(folder)


def test_weights_are_told_by_their_place_whatever_their_names_and_order(source, traced, imported):
    folder = traced("llama")
    with edited(folder) as model:
        stored = [tensor.name for tensor in model.graph.initializer]
        renamed = dict(zip(stored, stored[1:] + stored[:1], strict=True)) | {"attention_mask": "b", "input_ids": "a"}
        for item in (*model.graph.initializer, *model.graph.input):
            item.name = renamed[item.name]
        for node in model.graph.node:
            node.name, node.input[:] = "", [renamed.get(name, name) for name in node.input]
        model.graph.node.reverse()
    assert_same_weights(imported(folder), source("llama"))


def test_weights_that_changed_places_are_read_where_the_graph_uses_them(source, traced, imported):
    folder = traced("qwen2")
    with edited(folder) as model:
        gate, up = nodes(model, "MatMul", "gate_proj")[0], nodes(model, "MatMul", "up_proj")[0]
        gate.input[1], up.input[1] = up.input[1], gate.input[1]
    found, original = (load_file(each / "model.safetensors") for each in (imported(folder), source("qwen2")))
    assert np.array_equal(found["model.layers.0.mlp.gate_proj.weight"], original["model.layers.0.mlp.up_proj.weight"])


def test_fused_operators_in_bfloat16_are_read_and_probed(source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export", ml_dtypes.bfloat16)
    assert_same_weights(imported(folder), source("plain"), ml_dtypes.bfloat16)


def test_genai_config_and_the_graph_stand_in_for_config_json(source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export")
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    staging = imported(folder)
    assert_same_model(staging, source("plain"))
    config = json.loads((staging / "config.json").read_text())
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e6}
    assert (config["rms_norm_eps"], config["eos_token_id"]) == (1e-6, [3, 257])
    assert json.loads((staging / "generation_config.json").read_text()) == {"do_sample": True, "top_k": 7}
    (folder / "genai_config.json").unlink()
    with pytest.raises(TokenplaneError, match=r"has no config\.json"):
        imported(folder)


@pytest.mark.parametrize("is_cut", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_reduced_vocabulary_keeps_the_original_ids(is_cut, source, tmp_path, imported):
    folder, kept, tokens = fused(source("plain"), tmp_path / "export"), np.arange(2, 258, 3), random_tokens(20)
    if is_cut:
        with edited(folder) as model:
            head = model.graph.initializer[-1]
            head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(head)[:, kept], head.name))
        with pytest.raises(TokenplaneError, match=r"lm_head.weight is \[86, 96\] in the graph and \[258, 96\]"):
            imported(folder)
    edit_json(folder / "config.json", reduced_vocab_size=len(kept))
    with pytest.raises(TokenplaneError, match=r"needs vocab_map\.safetensors"):
        imported(folder)
    save_file({"vocab_map": kept}, folder / "vocab_map.safetensors")
    with LLM(imported(folder), backend="cpu", threads=1) as llm:
        (found,) = tokens_of(llm.generate([tokens], greedy(1)))
    assert found == [kept[oracle_logprobs(oracle(source("plain")), tokens)[-1, kept].argmax()]]


def test_a_graph_that_onnx_runtime_cannot_run_is_imported_with_a_plain_warning(source, traced, imported, caplog):
    folder = traced("qwen2")
    with edited(folder) as model:
        model.opset_import[0].version = 999
    assert_same_weights(imported(folder, probed=False), source("qwen2"))
    assert "this ONNX Runtime cannot run it" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("short", [["reference"], ["reference", "cpu"]])
def test_the_probe_moves_on_from_a_backend_that_lacks_the_memory(short, source, tmp_path, imported, monkeypatch):
    def open_llm(*arguments, backend, **settings):
        if backend in short:
            raise OutOfMemoryError("too little")
        return LLM(*arguments, backend=backend, **settings)

    monkeypatch.setattr(probe, "LLM", open_llm)
    monkeypatch.setattr(probe, "list_backends", lambda: [inspect_backend("cpu"), inspect_backend("reference")])
    imported(fused(source("plain"), tmp_path / "export"), probed="cpu" not in short)


@pytest.mark.parametrize("external", [False, True])
def test_one_tensor_is_in_memory_at_a_time(external, source, tmp_path, monkeypatch):
    folder = fused(source("plain"), tmp_path / "export")
    with edited(folder) as model:
        for tensor in (tensor for tensor in model.graph.initializer if 160 in tensor.dims):
            wide = np.ones([4096 if size == 160 else size for size in tensor.dims], np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 4096}))
    if external:
        move_data_out(folder)
    monkeypatch.setattr(conversion, "probe", lambda *_: None)
    (tmp_path / "staging").mkdir()
    tracemalloc.start()
    try:
        import_onnx(folder, tmp_path / "staging")
        assert tracemalloc.get_traced_memory()[1] < 3 * wide.nbytes  # One of the six, aligned and then transposed.
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_probe_transposes_each_weight_only_as_it_is_needed(source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export", np.float16)
    with edited(folder) as model:
        for tensor in [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2 and 96 in tensor.dims][1:]:
            name, tensor.name = tensor.name, f"{tensor.name} transposed"
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).T, tensor.name))
            model.graph.node.insert(0, onnx.helper.make_node("Transpose", [tensor.name], [name]))
    assert_same_weights(imported(folder), source("plain"), np.float16)
    steps = [node.op_type for node in portable_graph(OnnxGraph(ExportFolder(folder)), {}, {})[0].graph.node]
    assert {tuple(steps[at - 2 : at]) for at, op in enumerate(steps) if op == "MatMul"} == {("Cast", "Transpose")}


def test_without_the_extra_the_error_says_how_to_install_it(tmp_path):
    program = (
        "import sys; sys.modules['onnx'] = None\n"
        "from tokenplane_engine.building.onnx import import_onnx; import_onnx('.', '.')"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "UnsupportedError" in error
    assert 'pip install "./core[onnx]"' in error
