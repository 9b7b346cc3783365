"""What a job writes. Texts are held against `LLM`, and shapes against the types of the `openai` package."""

import contextlib
import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys

import attrs
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion

from tests.support.batch_files import CHAT, answers, config, read_records, request, write_lines
from tests.support.paths import ROOT
from tests.support.tiny_chat_model import save_adapter
from tokenplane import DeviceLostError, hookimpl
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends.batch import answers as answering
from tokenplane_engine.frontends.batch.entries import Entry, Problem
from tokenplane_engine.frontends.batch.job import answer_here, run_job
from tokenplane_engine.frontends.service import Service

OPTIONS = ["--backend", "cpu", "--threads", "1", "--served-model-name", "tiny"]


def test_each_request_is_answered_as_it_would_be_alone_in_the_order_of_the_input(model, source, target, tmp_path):
    adapter = save_adapter(tmp_path / "adapter")
    requests = [*map(request, range(20)), request(20, model="sql"), request(21, stream=True)]
    given = attrs.evolve(config(model, max_num_seqs=4), adapters={"sql": str(adapter)})
    run_job(given, write_lines(source, requests), target)
    records = read_records(target)
    assert len({record["id"] for record in records}) == len(requests)
    with LLM(model, backend="cpu", threads=1, max_lora_rank=4) as llm:
        for asked, record in zip(requests, records, strict=True):
            body, response = asked["body"], record["response"]
            assert list(record) == ["id", "custom_id", "response", "error"]
            assert list(response) == ["status_code", "request_id", "body"]
            assert (record["custom_id"], record["error"], response["status_code"]) == (asked["custom_id"], None, 200)
            params = SamplingParams(temperature=1, seed=body["seed"], max_tokens=body["max_tokens"])
            if asked["url"] == CHAT:
                (alone,) = llm.chat(body["messages"], params)
                parsed = ChatCompletion.model_validate(response["body"], strict=True)
                text = parsed.choices[0].message.content
            else:
                (alone,) = llm.generate(body["prompt"], params, lora=adapter if body["model"] == "sql" else None)
                parsed = Completion.model_validate(response["body"], strict=True)
                text = parsed.choices[0].text
            assert (text, parsed.usage.prompt_tokens) == (alone.outputs[0].text, len(alone.prompt_token_ids))


def test_a_bad_line_gets_an_error_record_with_its_number(model, source, target):
    lines = [b"", b"{oops", request(1, model="gpt"), request(2), request(4, prompt="a" * 5000), request(5, n=0)]
    run_job(config(model), write_lines(source, lines), target)
    records = read_records(target)
    assert records.pop(2)["error"] is None
    errors = [BatchError.model_validate(record["error"], strict=True) for record in records]
    assert [(error.line, error.code) for error in errors] == [
        (2, "invalid_json_line"), (3, "model_not_found"), (5, "context_length_exceeded"), (6, "invalid_value"),
    ]  # fmt: skip
    assert all(error.message.startswith(f"line {error.line}: ") for error in errors)
    assert errors[0].message.endswith(" at column 2")
    assert [record["response"] and record["response"]["status_code"] for record in records] == [None, 404, 400, 400]
    assert records[3]["response"]["body"]["error"]["param"] == errors[3].param == "n"


def test_an_empty_input_gives_an_empty_output(model, source, target):
    run_job(config(model), write_lines(source, [b""]), target)
    assert target.read_bytes() == b""


def test_a_lost_device_records_no_failure_so_that_the_next_run_answers_all(model, source, target, tmp_path):
    steps = itertools.count()

    class Losing:
        @hookimpl
        def replay_trace(self):
            if next(steps) == 30:
                raise DeviceLostError("the card fell off the bus")

    def losing(work):
        return answer_here(attrs.evolve(work, config=config(model, max_num_seqs=2, extensions=[Losing()])))

    write_lines(source, map(request, range(30)))
    with pytest.raises(DeviceLostError, match="fell off the bus"):
        run_job(config(model), source, target, losing)
    run_job(config(model), source, target)
    run_job(config(model), source, tmp_path / "alone")
    assert answers(target) == answers(tmp_path / "alone")


def test_a_slow_request_holds_no_one_up_until_the_records_behind_it_reach_their_limit(model, monkeypatch):
    monkeypatch.setattr(answering, "MAX_HELD_BYTES", 20_000)
    started, waits = [], itertools.count()

    def endless():
        yield Entry(line=1, url=request(0)["url"], body=request(0)["body"])
        for line in itertools.count(2):
            started.append(line)
            yield Entry(line=line, custom_id="a" * 870, problem=Problem(code="code", message="message"))

    with Service(config(model)) as service:
        submit = service.submit

        def slow(*arguments, **options):
            call = submit(*arguments, **options)
            call.done = lambda: next(waits) > 22
            return call

        service.submit = slow
        assert json.loads(next(answering.answer(service, "job", endless())).data)["error"] is None
    assert len(started) == 20  # Each record is a little over 1,000 bytes.


def test_requests_are_read_only_as_there_is_room_and_share_steps(model):
    read = []

    def entries():
        for line in range(1, 1000):
            read.append(line)
            yield Entry(line=line, url=request(0)["url"], body=request(0)["body"])

    with Service(config(model, max_num_seqs=4)) as service:
        submit, calls = service.submit, []

        def gated(*arguments, **options):  # None is seen to end until eight have started.
            calls.append(call := submit(*arguments, **options))
            call.done = lambda: len(calls) >= 8
            return call

        service.submit = gated
        next(answering.answer(service, "job", entries()))
    assert len(read) == 8


def command(*arguments, before="pass"):
    code = f"import sys; {before}; from tokenplane_engine.frontends.cli.app import main; main()"
    return [sys.executable, "-c", code, "batch", *map(str, arguments)]


def test_the_manuals_example_runs_with_no_extra_installed(model, tmp_path):
    page = (ROOT / "docs/batch.md").read_text(encoding="utf-8")
    lines, record = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    (tmp_path / "in.jsonl").write_text(lines)
    _, *words = re.search(r"^tokenplane batch (.*)", page, re.MULTILINE)[1].split()
    absent = "sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client', 'ray']))"
    done = subprocess.run(
        command(model, *words, *OPTIONS[:4], before=absent), cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.endswith("out.jsonl is complete: 2 answered, 1 failed\n")
    shown, written = json.loads(record), read_records(tmp_path / "out.jsonl")[-1]
    assert shown | {"id": ""} == written | {"id": ""}


def test_a_terminal_gets_a_bar_and_ctrl_c_says_how_to_go_on(model, source, target):
    write_lines(source, [request(1, model="\x1b]0;x"), *(request(2 * i, max_tokens=900, n=8) for i in range(3000))])
    terminal, inner = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TTY_")} | {"TERM": "xterm"}
    with subprocess.Popen(command(model, source, target, *OPTIONS), stderr=inner, env=environment) as job:
        os.close(inner)
        shown = b""
        while not re.search(rb"[1-9]/3001.* lines, 1 failed", shown):
            shown += os.read(terminal, 4096)
        job.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while piece := os.read(terminal, 4096):
                shown += piece
    os.close(terminal)
    assert job.returncode == 130
    assert re.search(rb"stopped: \d+ of 3001 lines done, 1 failed. Run the same command to resume", shown)
    assert b"\x1b]" not in shown
    assert b"Traceback" not in shown
    assert read_records(target)[0]["custom_id"] == "id-1"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(model, source, tmp_path):
    """The larger input has 90 MB and 100,000 ids more. One request in 50 reaches the engine."""
    peaks = []
    for count in (20_000, 120_000):
        lines = (request(i, max_tokens=1, user="a" * 700, model="other" if i % 50 else "tiny") for i in range(count))
        write_lines(source, lines)
        # The kernel's own figure for a child starts from the size of its parent.
        report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
        arguments = command(model, source, tmp_path / f"out-{count}", *OPTIONS, "--num-blocks", 64, before=report)
        done = subprocess.run(arguments, capture_output=True, text=True, check=True)
        assert f"{count // 50} answered" in done.stderr
        peaks.append(int(re.search(r"VmHWM:\s+(\d+) kB", done.stdout)[1]))
    assert peaks[1] - peaks[0] < 6 << 10, peaks
