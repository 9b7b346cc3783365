"""Edits graphs, and builds one from ONNX Runtime's fused operators without an exporter."""

import contextlib
import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from tests.engine.building.onnx.exporters import copy_settings


@contextlib.contextmanager
def edited(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    yield model
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def nodes(model, op, name=""):
    return [node for node in model.graph.node if node.op_type == op and name in node.name]


def insert_after(model, node, op, *operands, **attributes):
    """All that read the node's result then read `op` of it and the constants in `operands`."""
    result, node.output[0] = node.output[0], f"{node.output[0]} before"
    names = [f"{result} operand {index}" for index in range(len(operands))]
    model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, operands), names))
    model.graph.node.append(helper.make_node(op, [node.output[0], *names], [result], "inserted", **attributes))


def set_attribute(node, name, value):
    kept = [entry for entry in node.attribute if entry.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def move_data_out(folder, location="model.onnx.data"):
    model = onnx.load(folder / "model.onnx")
    settings = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **settings)


def fused(source, folder, dtype=np.float32):
    """The model "plain" as GenAI's builder lays it out for a GPU, with genai_config.json beside config.json."""
    weights, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    graph, element = onnx.GraphProto(name="fused"), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def add(op, *inputs, outputs=1, **attributes):
        names = [f"{len(graph.node)}.{index}" for index in range(outputs)]
        given = [item if isinstance(item, str) else f"{names[0]}/{at}" for at, item in enumerate(inputs)]
        for name, item in zip(given, inputs, strict=True):
            if not isinstance(item, str):
                graph.initializer.append(numpy_helper.from_array(item.astype(dtype if item.ndim else item.dtype), name))
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        graph.node.append(helper.make_node(op, given, names, f"{op} {names[0]}", domain=domain, **attributes))
        return names if outputs > 1 else names[0]

    def add_norm(hidden, update, name):
        return add("SkipSimplifiedLayerNormalization", hidden, update, weights[name], outputs=4, epsilon=1e-6)[::3]

    angles = np.outer(np.arange(700), 1e6 ** -(np.arange(16) / 16))
    total = add("Cast", add("Size", "attention_mask"), to=TensorProto.INT32)
    last = add("Unsqueeze", add("Sub", total, np.array(1, np.int32)), add("Constant", value_ints=[0]))
    hidden = add("Gather", weights["model.embed_tokens.weight"], "input_ids")
    x = add("SimplifiedLayerNormalization", hidden, weights["model.layers.0.input_layernorm.weight"], epsilon=1e-6)
    for index, following in enumerate(["model.layers.1.input_layernorm.weight", "model.norm.weight"]):
        own = {name.split(".")[-2]: tensor.T for name, tensor in weights.items() if f"layers.{index}." in name}
        qkv = add("MatMul", x, np.hstack([own["q_proj"], own["k_proj"], own["v_proj"]]))
        inputs = [qkv, *[""] * 4, last, total, np.cos(angles), np.sin(angles), *[""] * 5, own["q_norm"], own["k_norm"]]
        attended = add("GroupQueryAttention", *inputs, outputs=3, num_heads=6, kv_num_heads=2, do_rotary=1)[0]
        update = add("MatMul", attended, own["o_proj"])
        x, hidden = add_norm(hidden, update, f"model.layers.{index}.post_attention_layernorm.weight")
        gate = add("MatMul", x, own["gate_proj"])
        product = add("Mul", add("Mul", gate, add("Sigmoid", gate)), add("MatMul", x, own["up_proj"]))
        x, hidden = add_norm(hidden, add("MatMul", product, own["down_proj"]), following)
    graph.output.append(helper.make_tensor_value_info(add("MatMul", x, weights["lm_head.weight"].T), element, None))
    for name in ("input_ids", "attention_mask"):
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]))

    copy_settings(source, folder)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), folder / "model.onnx")
    sizes = {
        key: config[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
    }
    stated = {"type": "qwen3", "vocab_size": 258, "context_length": 700, "decoder": sizes | {"head_size": 32}}
    settings = {
        "model": stated | {"eos_token_id": [3, 257]},
        "search": {"do_sample": True, "top_k": 7, "max_length": 9},
    }
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder
