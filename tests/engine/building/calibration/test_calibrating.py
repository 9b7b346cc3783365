"""Calibrated builds, judged by transformers in float32."""

from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import transformers

from tests.support.command import run
from tests.support.sound_backends import Plain, Tiled
from tests.support.tiny_families import TINY, family_oracle, save_family
from tests.support.tiny_gguf import save_gguf
from tests.support.tiny_models import (
    BOS,
    SMOLLM,
    edit_json,
    engine_logprobs,
    greedy,
    oracle,
    oracle_logprobs,
    save_model,
)
from tokenplane import InvalidInputError, QuantFormat, kernels, open_device
from tokenplane_engine import LLM, BuilderConfig, build
from tokenplane_engine.building.calibration import calibrator, experts
from tokenplane_engine.building.calibration.stage_runner import StageRunner
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.models.loading import open_tokenizer, read_model

QUICK = ("granitemoehybrid", "gemma4_text")
"""They have experts, packed projections, a recurrent state and a shared cache."""
FAMILIES = [
    *QUICK,
    *(pytest.param(name, marks=pytest.mark.slow) for name in TINY if name not in QUICK),
]


def held_out(model, passage):
    """The window that a build holds out of the passage's six."""
    return [BOS, *open_tokenizer(model).encode(passage.read_text(), add_special_tokens=False)[3 * 511 : 4 * 511]]


def divergence(truth, engine, ids):
    with LLM(engine, backend="cpu", threads=1, kv_cache_dtype="float32") as llm:
        return float((np.exp(truth) * (truth - engine_logprobs(llm, ids))).sum(axis=1).mean())


def size(engine):
    return sum(tensor.nbytes for tensor in set(read_model(engine).tensors.values()))


def calibrated(model, engine, text, quantization="int4", backend="cpu", **more):
    build(model, engine, quantization=quantization, calibration=text, backend=backend, **more)
    return engine


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_loses_less_than_with_plain_rounding_and_reports_how_much(name, passage, tmp_path):
    model = save_family(tmp_path / "model", name)
    edit_json(model / "tokenizer_config.json", tokenizer_class="TokenizersBackend")  # Gemma's own would not read bytes.
    engine = calibrated(model, tmp_path / "engine", passage)
    build(model, tmp_path / "plain", quantization="int4")
    ids = held_out(model, passage)
    truth = oracle_logprobs(family_oracle(model), ids)
    found = divergence(truth, engine, ids)
    assert found < 0.8 * divergence(truth, tmp_path / "plain", ids)
    assert read_engine(engine).calibration.kl_divergence == pytest.approx(found, rel=0.001)
    assert size(engine) <= size(tmp_path / "plain")


@pytest.mark.slow
def test_int8_is_calibrated_in_its_usual_formats(tiny, passage, tmp_path):
    engine = calibrated(tiny, tmp_path / "engine", passage, "int8", "reference")
    build(tiny, tmp_path / "plain", quantization="int8")
    ours, plain = read_model(engine).tensors, read_model(tmp_path / "plain").tensors
    assert {name: one.format for name, one in ours.items()} == {name: one.format for name, one in plain.items()}
    ids = held_out(tiny, passage)
    truth = oracle_logprobs(oracle(tiny), ids)
    assert divergence(truth, engine, ids) < divergence(truth, tmp_path / "plain", ids)


def test_the_command_calibrates_with_the_models_own_text_and_inspect_shows_the_result(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=128, tie_word_embeddings=True)
    status, out, err = run(
        "build", model, tmp_path / "first", "--quantization", "int4", "--calibration", "self", "--backend", "cpu"
    )
    assert (status, err) == (0, "")
    second = read_engine(calibrated(model, tmp_path / "second", "self"))
    assert read_engine(tmp_path / "first").fingerprint == second.fingerprint
    line = (
        "Calibrated with 4,096 tokens. KL divergence from the unquantised model: "
        f"{second.calibration.kl_divergence:.3g} nats, on 512 held-out tokens"
    )
    assert line in out
    assert line in run("inspect", tmp_path / "first")[1]


class SmallBuffers(Plain):
    declared = {"max_buffer_bytes": 1 << 17, "max_rows": 64}  # noqa: RUF012


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Tiled, SmallBuffers])
def test_a_backend_with_limits_of_its_own_calibrates_too(backend, passage, tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe", vocab_size=258, hidden_size=160)
    build(model, tmp_path / "plain", quantization="int4")
    ids = held_out(model, passage)[:64]
    truth = oracle_logprobs(family_oracle(model), ids)
    engine = calibrated(model, tmp_path / "engine", passage, backend=backend)
    assert divergence(truth, engine, ids) < 0.9 * divergence(truth, tmp_path / "plain", ids)


def test_an_expert_that_no_token_chooses_stays_close_to_its_weights(tmp_path):
    files = read_model(save_family(tmp_path, "mixtral"))
    node = next(node for node in files.description.graph.nodes if node.kernel is kernels.Experts)
    random = np.random.default_rng(0)
    logits = random.standard_normal((200, 4), np.float32) - np.float32([0, 0, 0, 100])
    rows = {node.operands["x"]: random.standard_normal((200, 96), np.float32), node.operands["logits"]: logits}
    formats = {node.operands[field].name: QuantFormat(bits=4, group_size=32) for field in ("gate", "up", "down")}
    with open_device("cpu", threads=1) as device:
        rounded = experts.round_experts(
            StageRunner(device, files.description, 64), node, files.tensors, formats, rows, rows
        )
    assert rounded.keys() == formats.keys()
    for name, matrix in rounded.items():
        exact, found = np.split(files.tensors[name].load(), 4)[3], np.split(matrix.dequantize(), 4)[3]
        assert np.square(found - exact).sum() < 0.012 * np.square(exact).sum()  # Plain rounding leaves 0.0075.


def test_an_interrupted_build_leaves_the_old_engine_and_nothing_else(tiny, passage, tmp_path, monkeypatch):
    build(tiny, tmp_path / "engine")
    before = read_engine(tmp_path / "engine")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(calibrator.Calibrator, "divergence", interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrated(tiny, tmp_path / "engine", passage)
    before.verify()
    assert [path.name for path in tmp_path.iterdir()] == ["engine"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": "self"}, "calibration needs a quantization"),
        ({"calibration": "absent.txt", "quantization": "int4"}, "there is no file absent.txt"),
        ({"calibration": 3, "quantization": "int4"}, "calibration must be a path"),
        ({"calibration": "self", "quantization": "int4", "config": BuilderConfig(eagle_draft=True)}, "to the base"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_looked_for(arguments, message, tmp_path):
    with pytest.raises(InvalidInputError, match=message):
        build(tmp_path / "no model", tmp_path / "engine", **arguments)


@pytest.mark.slow
def test_a_float_gguf_file_gives_the_weights_of_its_checkpoint_and_a_quantised_one_is_refused(passage, tmp_path):
    floats = save_gguf(tmp_path / "float.gguf", tmp_path / "twin", [gguf.GGMLQuantizationType.F16])
    found = read_model(calibrated(floats, tmp_path / "from_gguf", passage)).tensors
    expected = read_model(calibrated(tmp_path / "twin", tmp_path / "from_twin", passage)).tensors
    for name, matrix in expected.items():
        if matrix.is_matrix:
            assert np.array_equal(found[name].load().dequantize(), matrix.load().dequantize()), name
    with pytest.raises(InvalidInputError, match="quantised already"):
        calibrated(save_gguf(tmp_path / "mixed.gguf", tmp_path / "mixed"), tmp_path / "engine", passage)


@pytest.mark.slow
def test_smollm_loses_under_half_of_what_plain_rounding_does(passage, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(topics["specialnames"][:24_000])
    engine = calibrated(SMOLLM, tmp_path / "engine", text)
    build(SMOLLM, tmp_path / "plain", quantization="int4")
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(passage.read_text()).input_ids[:256]
    truth = oracle_logprobs(oracle(SMOLLM), ids)

    def squared_error(folder):
        with LLM(folder, backend="cpu") as llm:
            (result,) = llm.generate([ids], greedy(1, prompt_logprobs=0))
        rows = zip(ids[1:], result.prompt_logprobs[1:], truth, strict=False)
        return sum((found[token] - exact[token]) ** 2 for token, found, exact in rows)

    assert squared_error(engine) < 0.5 * squared_error(tmp_path / "plain")
    on_disk = [sum(path.stat().st_size for path in folder.iterdir()) for folder in (engine, tmp_path / "plain")]
    assert on_disk[0] <= on_disk[1]
