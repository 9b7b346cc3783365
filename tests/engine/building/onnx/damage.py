"""A seeded fuzzer of graphs."""

import collections
import random
import shutil

import numpy as np
import onnx
from onnx import helper

from tests.engine.building.onnx.graphs import insert_after
from tokenplane import TokenplaneError
from tokenplane_engine.building.onnx import import_onnx


def damage(rng, data):
    """A graph's bytes with one fault, in its encoding or in its meaning."""
    if (kind := rng.randrange(10)) == 0:
        return data[: rng.randrange(len(data))]
    if kind == 1:
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(rng.randint(1, 3)) + data[at + 1 :]
    model = onnx.ModelProto.FromString(data)
    node, other = rng.choices(model.graph.node, k=2)
    tensor, entry = rng.choice(model.graph.initializer), rng.choice([a for n in model.graph.node for a in n.attribute])
    if kind == 2:
        node.op_type = other.op_type
    elif kind == 3 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", other.output[0], tensor.name, "attention_mask"])
    elif kind == 4:
        del rng.choice([node.input, node.input, node.output, node.attribute])[rng.randrange(3) :]
    elif kind == 5:
        tensor.dims[:] = rng.choice([tensor.dims[::-1], [*tensor.dims, 1], [int(np.prod(tensor.dims))], [0], []])
    elif kind == 6:
        rng.choice([tensor, entry.t]).data_type = rng.randrange(30)
    elif kind == 7:
        values = [0, -1, 2**62, float("nan"), float("inf"), 1e-30, [1.5], [2**40, -3], "text"]
        entry.CopyFrom(helper.make_attribute(entry.name, rng.choice(values)))
    elif kind == 8:
        insert_after(
            model, node, rng.choice(["Mul", "Div", "Add", "Reshape"]), rng.choice([np.float32("nan"), 0, [0, 0]])
        )
    else:
        kind = rng.choice(model.graph.input).type.tensor_type
        kind.elem_type = rng.choice([kind.elem_type, rng.randrange(20)])
        kind.shape.dim[rng.randrange(2)].dim_value = rng.choice([1, 5, -1, 2**40])
    return model.SerializeToString()


def fuzz(folder, count, staging):
    """Each damaged graph is refused in one line, or imported. Returns the outcomes."""
    rng, sound, outcomes = random.Random(count), (folder / "model.onnx").read_bytes(), collections.Counter()
    for _ in range(count):
        (folder / "model.onnx").write_bytes(damage(rng, sound))
        staging.mkdir()
        try:
            import_onnx(folder, staging)
            outcomes["imported"] += 1
        except TokenplaneError as error:
            assert "\n" not in str(error), error  # noqa: PT017
            outcomes[str(error).split(": ")[1][:12]] += 1
        shutil.rmtree(staging)
    return outcomes
