"""The command, run as a process."""

import json
import re
import signal
import subprocess

import pytest

from tests.support.command import COMMAND, run
from tests.support.tiny_encoders import save_encoder
from tests.support.tiny_families import save_family
from tests.support.tiny_models import SMOLLM, greedy
from tokenplane import UnsupportedError
from tokenplane_engine.frontends.cli.app import build_app


def test_generate_streams_the_answer_and_closes_with_its_speed():
    status, out, err = run("generate", SMOLLM, "What is the capital of France?", "--chat", "--backend", "cpu")
    assert (status, out) == (0, "The capital of France is Paris.\n")
    assert re.fullmatch(r"\[cpu: .* at [\d.]+ tokens/s\]", err.splitlines()[-1])


def test_options_and_standard_input_reach_the_engine(open_llm, tiny):
    options = ["--backend", "reference", "--temperature", 0.9, "--seed", 4, "--max-tokens", 12, "--ignore-eos"]
    _, out, _ = run("generate", tiny, "-", *options, "--block-size", 4, stdin="é\r\nb".encode("utf-8-sig"))
    (expected,) = open_llm(backend="reference").generate("é\nb", greedy(12, temperature=0.9, seed=4))
    assert out == expected.outputs[0].text + "\n"


def test_chat_remembers_forgets_and_survives_a_message_that_is_too_long(tiny):
    lines = ["hi", "", "hi", "x" * 800, "/clear", "hi", "/exit", "never"]
    status, _, err = run("chat", tiny, "--backend", "cpu", "--max-tokens", 3, stdin="\r\n".join(lines).encode())
    first, second, third = map(int, re.findall(r"(\d+) prompt tokens", err))
    assert status == 0
    assert first == third < second
    assert "too long" in err


@pytest.mark.parametrize("words", [["generate", "hi"], ["chat"], ["bench"]])
def test_a_model_that_does_not_generate_is_refused_with_its_use(tiny, tmp_path, words):
    def start(model, *options):
        name, *rest = words
        build_app(name)(
            [name, str(model), *rest, "--backend", "cpu", "--threads", "1", *options], standalone_mode=False
        )

    with pytest.raises(UnsupportedError, match=r"is a cross-encoder, and does not generate text: .* /v1/rerank"):
        start(save_encoder(tmp_path, scores=True))
    with pytest.raises(UnsupportedError, match=r"is an embedding model, .* /v1/embeddings"):
        start(tiny, "--runner", "pooling")


def test_backends_lists_what_is_installed():
    states = {row["name"]: row["state"] for row in json.loads(run("backends", "--json")[1])}
    assert states["cpu"] == states["reference"] == "usable"
    assert re.search(r"^cpu +usable", run("backends")[1], re.MULTILINE)


def test_bench_reports_rates_beside_the_measured_limits(tiny):
    report = json.loads(run("bench", tiny, "--backend", "cpu", "--rounds", 1, "--json")[1])
    assert set(report["results"]) == {"decode", "prefill", "batch"}
    assert "max_model_len" in report["skipped"]["long"]
    decode = report["results"]["decode"]
    # The float32 weights of two layers and the head, and five norms.
    weight_bytes = 4 * (2 * (2 * 96 * 96 + 2 * 32 * 96 + 3 * 160 * 96) + 258 * 96 + 5 * 96)
    # The 128 steps see 64.5 positions on average. Each has float16 keys and values, 32 wide, in two layers.
    kv_bytes = 64.5 * 2 * 2 * 32 * 2
    expected = decode["tokens_per_second"] * (weight_bytes + kv_bytes) / report["read_bytes_per_second"]
    assert decode["share_of_bandwidth"] == pytest.approx(expected)
    # A request's 191 rows meet the first layer, and the last one's attention. Only the 64 that give a token go on.
    attention_inputs, the_rest = 96 * 96 + 2 * 32 * 96, 96 * 96 + 3 * 160 * 96
    products = 191 * (2 * attention_inputs + the_rest) + 64 * (the_rest + 258 * 96)
    scores_and_values = 2 * 2 * 96 * sum(range(1, 192))
    batch = report["results"]["batch"]
    expected = batch["tokens_per_second"] * 2 * (products + scores_and_values) / 191 / report["flops"]
    assert batch["share_of_peak"] == pytest.approx(expected)


def test_bench_counts_only_the_experts_that_a_token_chooses(tmp_path):
    folder = save_family(tmp_path, "mixtral")
    report = json.loads(run("bench", folder, "--backend", "cpu", "--rounds", 1, "--json")[1])
    decode = report["results"]["decode"]
    # Each layer has attention, a router over four experts, and the two experts that it chooses.
    layer = 2 * 96 * 96 + 2 * 32 * 96 + 4 * 96 + 2 * 3 * 64 * 96
    weight_bytes = 4 * (2 * layer + 258 * 96 + 5 * 96)
    # Of the 128 steps, all but the first ten see a whole window of 11 positions.
    kv_bytes = (sum(range(1, 11)) + 118 * 11) / 128 * 2 * 2 * 32 * 2
    expected = decode["tokens_per_second"] * (weight_bytes + kv_bytes) / report["read_bytes_per_second"]
    assert decode["share_of_bandwidth"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["--block-size", 0], "block_size"), (["--top-p", 2], "top_p"), (["--backend-option", "x"], "NAME=VALUE")],
)
def test_an_expected_failure_is_one_line_and_a_non_zero_exit(tiny, arguments, named):
    status, out, err = run("generate", tiny, "hi", *arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"error: .*{named}.*\n", err)


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_an_endless_answer_ends_with_no_traceback(ending):
    command = [*COMMAND, "generate", SMOLLM, "Count:", "--ignore-eos", "--backend", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert re.fullmatch(f"{SMOLLM} is at commit [0-9a-f]{{40}}", process.stderr.read().decode().strip())
        assert process.wait() == (130 if ending == "interrupt" else 1)


def test_text_that_the_terminal_cannot_show_is_escaped(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    status, out, _ = run("generate", tiny, "hi", "--backend", "cpu", "--json-schema", json.dumps({"const": "é"}))
    assert (status, out) == (0, '"\\xe9"\n')


def run_within(megabytes, *arguments):
    limited = ["sh", "-c", f'ulimit -v {megabytes * 1024} && exec "$@"', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(limited, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "megabytes", [64, 385, 700, *(pytest.param(size, marks=pytest.mark.slow) for size in (140, 280, 400, 440, 520))]
)
def test_too_little_address_space_is_one_line_or_no_obstacle(tiny, megabytes):
    done = run_within(
        megabytes, "generate", tiny, "hi", "--chat", "--max-tokens", 2, "--backend", "cpu", "--threads", 2
    )
    expected = r"error: .*ulimit -v.*\n" if done.returncode else r"\[cpu: .*\n"
    assert re.fullmatch(expected, done.stderr)


def test_the_cache_is_sized_within_the_address_space():
    done = run_within(1200, "generate", SMOLLM, "Paris is", "--max-tokens", 2, "--backend", "cpu", "--threads", 2)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("unbuffered", ["", pytest.param("1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", ["--help", "backends", "generate MODEL hi --max-tokens 3 --backend cpu"])
def test_standard_output_on_a_full_disk_is_one_line(tiny, monkeypatch, command, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    arguments = [str(tiny) if word == "MODEL" else word for word in command.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot write to standard output: No space left on device\n")
