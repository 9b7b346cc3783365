"""A further peer, over scripts that answer as llama.cpp's and ik_llama.cpp's programs do."""

import json
from pathlib import Path

import pytest

from benchmarks.speed.llama_bench import LlamaBench
from benchmarks.speed.work import WORK

TESTS = [{"n_prompt": 512, "n_gen": 0, "avg_ts": 43.5}, {"n_prompt": 0, "n_gen": 32, "avg_ts": 18.25}]
TABLE = """
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|    32 |     31 |    8 |    504 |    5.000 |    51.20 |    7.000 |    35.43 |   12.000 |    42.00 |
"""


def script(path, body):
    path.write_text(f'#!/bin/sh\necho "$@" > "$0.arguments"\n{body}\n')
    path.chmod(0o755)
    return path


def arguments_of(program):
    return Path(f"{program}.arguments").read_text().strip()


def peer(text):
    return LlamaBench.parse(text, threads=2, gguf=lambda model, file_type: Path(f"{file_type}.gguf"))


def rates(engine, *work):
    with engine.start(None, "int4", 0) as timer:
        return [sample["rate"] for sample in timer([(WORK[name], {}) for name in work])]


@pytest.mark.parametrize("stream", [1, 2])
def test_each_program_gets_its_own_arguments_and_its_rates_are_read(tmp_path, stream):
    bench = script(tmp_path / "llama-bench", f"echo '{json.dumps(TESTS)}'")
    batched = script(tmp_path / "llama-batched-bench", f"echo '{TABLE}' >&{stream}")
    assert rates(peer(f"fork={bench} -rtr 1 -- -rtr"), "decode", "prefill", "batch") == [18.25, 43.5, 42]
    assert arguments_of(bench) == "-m Q4_0.gguf -t 2 -r 1 -o json -p 0,512 -n 32,0 -rtr 1"
    assert arguments_of(batched) == "-m Q4_0.gguf -t 2 -tb 2 -c 512 -npp 32 -ntg 31 -npl 8 -rtr"


@pytest.mark.parametrize(("usage", "ending"), [("-d, --n-depth <n>", "-n 64 -d 7040"), ("-gp", "-n 0 -gp 7040,64")])
def test_a_long_context_is_asked_for_as_the_program_spells_it(tmp_path, usage, ending):
    bench = script(tmp_path / "llama-bench", f"""[ "$1" = --help ] && echo '{usage}' || echo '[{{"avg_ts": 28}}]'""")
    assert rates(peer(f"fork={bench}"), "long") == [28]
    assert arguments_of(bench).endswith(ending)


def test_with_no_batched_program_it_runs_no_batch(tmp_path):
    engine = peer(f"fork={script(tmp_path / 'llama-bench', '')}")
    assert [engine.settings("int4", WORK[work]) for work in ("prefill", "batch")] == [[{}], []]


@pytest.mark.parametrize(("body", "said"), [("echo bad flag >&2; exit 3", "status 3: bad flag"), ("echo a", "no JSON")])
def test_a_failure_says_what_the_program_said(tmp_path, body, said):
    with pytest.raises(ChildProcessError, match=said):
        rates(peer(f"fork={script(tmp_path / 'llama-bench', body)}"), "decode")


@pytest.mark.parametrize(("text", "said"), [("llama-bench", "NAME=PATH"), ("fork=./missing", "missing is not a")])
def test_a_bad_peer_is_refused(text, said):
    with pytest.raises(ValueError, match=said):
        peer(text)
