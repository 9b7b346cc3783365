"""A graph that does not compute what its configuration says is refused, with the cause."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.engine.building.onnx.graphs import edited, fused, insert_after, nodes, set_attribute
from tests.engine.building.onnx.models import LLAMA3, YARN
from tests.support.tiny_models import edit_json
from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine.building.onnx import conversion

SLIDING = ["full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"rms_norm_eps": 1.1e-6}, r"rms_norm_eps .* is 1e-06 in the graph and 1.1e-06 in config.json"),
        ("qwen2", {"rope_theta": 10010.0}, "rope_theta"),
        ("llama", {"rope_scaling": None}, "rope_theta and its scaling"),
        ("llama", {"rope_scaling": LLAMA3 | {"factor": 4.1}}, "rope_theta and its scaling"),
        (
            "qwen3",
            {"rope_scaling": YARN | {"attention_factor": 1.07}},
            r"rotary gain .* is 1.069315 in the graph and 1.07 in",
        ),
        ("llama", {"hidden_act": "gelu"}, "hidden_act of layer 0 is silu in the graph and gelu in config.json"),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32}, r"heads .* 6 \(of size 16\)"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads of layer 0 is 2"),
        ("llama", {"num_hidden_layers": 3}, "num_hidden_layers is 2 in the graph and 3 in config.json"),
        ("llama", {"intermediate_size": 2**31 - 1}, r"gate_proj.weight is \[160, 96\] in the graph"),
        ("llama", {"vocab_size": 300}, r"embed_tokens.weight is \[258, 96\] in the graph"),
        ("llama", {"mlp_bias": False}, "mlp.gate_proj.bias is present in the graph and absent in config.json"),
        ("qwen3", {"model_type": "llama"}, "q_norm.weight is present in the graph"),
        ("llama", {"model_type": "qwen3"}, "q_norm.weight is absent in the graph"),
        ("qwen2", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        # These windows are longer than the probe.
        ("qwen2", {"sliding_window": 301}, "sliding_window of layer 1 is 300 in the graph and 301 in config.json"),
        ("qwen2", {"layer_types": SLIDING[::-1]}, "sliding_window of layer 0 is absent in the graph and 300"),
        ("qwen2", {"layer_types": None, "use_sliding_window": False}, "layer 1 is 300 in the graph and absent"),
        ("llama", {"model_type": "gemma"}, "model_type 'gemma' is not read from ONNX"),
    ],
)
def test_another_configuration_is_refused_by_its_key(name, changes, cause, traced, imported):
    folder = traced(name)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(TokenplaneError, match=cause):
        imported(folder)


def test_the_two_gelus_are_told_apart(traced, imported):
    folder = traced("mistral", dtype="float16", attention="eager", embeds=True)
    edit_json(folder / "config.json", hidden_act="gelu")
    with pytest.raises(TokenplaneError, match="is gelu_tanh in the graph and gelu in"):
        imported(folder)


@pytest.mark.parametrize(
    ("op", "place", "cause"),
    [
        ("Gather", "embed_tokens", "Mul node 'inserted' stands where the embedding"),
        ("MatMul", "lm_head", "Mul node 'inserted' stands where the LM head"),
        ("MatMul", "down_proj", "Mul node 'inserted' stands where the MLP's down projection"),
        ("MatMul", "up_proj", "stands where the MLP's up projection"),
        ("MatMul", "gate_proj", "hidden_act of layer 0 is an unknown function"),
        ("MatMul", "o_proj", "Mul node 'inserted' stands where attention's output projection"),
        ("Add", "q_proj", "attention scale of layer 0 is 0.250025 in the graph and 0.25 in"),
        ("Add", "v_proj", "values are scaled"),
        ("Softmax", "", "Mul node 'inserted' stands where attention's softmax"),
        ("Sqrt", "input_layernorm", "stands where the RMS norm before attention"),
    ],
)
def test_an_extra_scale_too_small_for_a_probe_is_refused(op, place, cause, traced, imported):
    folder = traced("qwen2")
    with edited(folder) as model:
        insert_after(model, nodes(model, op, place)[0], "Mul", np.float32(1.0001))
    with pytest.raises(TokenplaneError, match=cause):
        imported(folder)


def see_the_future(model):
    nodes(model, "LessOrEqual")[0].op_type = "GreaterOrEqual"


def rotate_backwards(model):
    insert_after(model, nodes(model, "Sin")[0], "Neg")


def interleave_the_shared_heads(model):
    insert_after(model, nodes(model, "Expand", "layers.1/self_attn")[0], "Transpose", perm=[0, 2, 1, 3, 4])


@pytest.mark.parametrize("edit", [see_the_future, rotate_backwards, interleave_the_shared_heads])
def test_the_probe_refuses_what_the_structure_does_not_show(edit, traced, imported):
    folder = traced("qwen2")
    with edited(folder) as model:
        edit(model)
    with pytest.raises(TokenplaneError, match=r"at position \d+ of a probe, ONNX Runtime's logits differ"):
        imported(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 1e-4},
        {"rope_theta": 10500.0},
        {"hidden_act": "gelu"},
        {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32},
        {"sliding_window": 94},
    ],
)
def test_the_probe_is_sharp_by_itself(changes, traced, imported, monkeypatch):
    folder = traced("qwen2")
    edit_json(folder / "config.json", **changes)
    monkeypatch.setattr(conversion, "check_structure", lambda *_: None)
    with pytest.raises(TokenplaneError, match=r"of a probe|fails in ONNX Runtime"):
        imported(folder)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("softcap", 30.0, "has softcap 30.0"),
        ("rotary_interleaved", 1, "has rotary_interleaved 1"),
        ("do_rotary", 0, "rotary embedding of layer 1 is absent"),
        ("local_window_size", 500, "sliding_window of layer 1 is 500"),
        ("scale", 0.18, "attention scale of layer 1 is 0.18"),
        ("qk_norm_epsilon", 1e-5, "rms_norm_eps of model.layers.1.self_attn.q_norm is 1e-05"),
        ("num_heads", 1, "num_attention_heads of layer 1"),
        ("num_heads", "six", "num_heads b'six', which is of a wrong type"),
    ],
)
def test_a_fused_attention_with_another_setting_is_refused(attribute, value, cause, source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export")
    with edited(folder) as model:
        set_attribute(nodes(model, "GroupQueryAttention")[1], attribute, value)
    with pytest.raises(TokenplaneError, match=cause):
        imported(folder)


def test_tables_in_half_precision_still_show_another_theta(source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export", np.float16)
    edit_json(folder / "config.json", rope_theta=1.001e6)
    with pytest.raises(TokenplaneError, match="rope_theta"):
        imported(folder)


def test_a_quantised_graph_is_refused_by_name(traced, imported):
    from onnxruntime.quantization import quantize_dynamic

    folder = traced("qwen2")
    quantize_dynamic(folder / "model.onnx", folder / "model.onnx")
    with pytest.raises(UnsupportedError, match=r"it is quantised \(\w+ node .*export it in fp32, fp16 or bf16"):
        imported(folder)


def test_integer_weights_behind_a_cast_are_refused_as_quantised(source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export")
    with edited(folder) as model:
        model.graph.initializer.append(numpy_helper.from_array(np.ones((96, 258), np.int8), "bytes"))
        model.graph.node.append(helper.make_node("Cast", ["bytes"], ["head"], to=TensorProto.FLOAT))
        nodes(model, "MatMul")[-1].input[1] = "head"
    with pytest.raises(UnsupportedError, match=r"quantised \(weights of int8\)"):
        imported(folder)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (helper.make_node("PyOp", [], ["y"], domain="ai.onnx.contrib"), "'ai.onnx.contrib' needs code from elsewhere"),
        (helper.make_node("EPContext", [], ["y"], domain="com.microsoft"), "needs code from elsewhere"),
        (helper.make_node("Loop", [], ["y"], body=helper.make_graph([], "body", [], [])), "without control flow"),
    ],
)
def test_the_graph_is_only_data(node, cause, source, tmp_path, imported):
    folder = fused(source("plain"), tmp_path / "export")
    with edited(folder) as model:
        model.graph.node.append(node)
    with pytest.raises(UnsupportedError, match=cause):
        imported(folder)
