"""A job that stops goes on with no line lost or doubled, and only as the same job."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from tests.support.batch_files import answers, config, echo, read_records, request, write_lines
from tests.support.paths import ROOT
from tests.support.tiny_chat_model import save_adapter
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.frontends.batch.job import run_job

LINES = [request(0), b"", b"{", request(1), request(0), request(2)]


def interrupt(mode, model, source):
    (folder := source.parent / mode).mkdir()
    command = [sys.executable, "-m", "tests.engine.frontends.batch.interrupt", mode, model, source, folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder, done.stdout.splitlines()


def unused(work):
    raise AssertionError("no engine should start")


@pytest.fixture
def begun(model, source, target):
    """The output holds two of its five records. Gives all five."""
    run_job(config(model), write_lines(source, LINES), target, echo)
    whole = target.read_bytes()
    target.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]))
    return whole


@pytest.mark.parametrize("mode", ["some_lines", pytest.param("every_line", marks=pytest.mark.slow)])
def test_sigkill_anywhere_in_the_handling_of_the_files(model, source, target, mode):
    run_job(config(model), write_lines(source, LINES[:4]), target, echo)
    killed = list(interrupt(mode, model, source)[0].glob("*.jsonl"))
    assert len(killed) > 40
    assert {path.read_bytes().count(b"\n") for path in killed} == {0, 1, 2, 3}
    for path in killed:
        run_job(config(model), source, path, echo)
        assert path.read_bytes() == target.read_bytes(), path.name


@pytest.mark.parametrize(("mode", "said"), [("again_and_again", "killed"), ("growing_disk", "(File too large)")])
def test_an_engine_that_is_stopped_many_times_gives_the_output_of_one_run(model, source, target, mode, said):
    run_job(config(model), write_lines(source, [*LINES, *map(request, range(3, 30))]), target)
    folder, messages = interrupt(mode, model, source)
    assert len(messages) >= 6
    assert all(said in message for message in messages)
    assert answers(folder / "out.jsonl") == answers(target)


@pytest.mark.parametrize("zeros", [0, 5000])
def test_a_record_that_is_cut_at_any_byte_is_written_again(model, source, target, begun, zeros):
    start = target.stat().st_size
    end = begun.index(b"\n", start)
    for cut in [*range(start, start + 45), *range(start + 45, end, 29), end]:
        target.write_bytes(begun[:cut] + bytes(zeros))
        run_job(config(model), source, target, echo)
        assert target.read_bytes() == begun


def test_a_given_chat_template_is_known_by_its_contents(model, source, target, tmp_path):
    template = "{{ messages[0].content }}"
    (path := tmp_path / "mine.jinja").write_text(template)
    run_job(config(model, chat_template=str(path)), write_lines(source, LINES), target, echo)
    run_job(config(model, chat_template=template), source, target, unused)
    path.write_text(template + "!")
    for settings in ({"chat_template": str(path)}, {}):
        with pytest.raises(InvalidInputError, match="chat_template"):
            run_job(config(model, **settings), source, target, unused)


def test_only_what_is_left_is_run(model, source, target, begun, capsys):
    def watched(work):
        assert [entry.line for entry in work.entries()] == [4, 5, 6]
        return echo(work)

    run_job(config(model), source, target, watched)
    assert read_records(target)[3]["error"]["code"] == "duplicate_custom_id"  # Of a line from the first run.
    assert "resuming: 2 of 5 lines done, 1 failed" in capsys.readouterr().err
    run_job(config(model), source, target, unused)
    assert "is complete: 3 answered, 2 failed" in capsys.readouterr().err
    assert target.read_bytes() == begun


def refused(given, source, target, cause, kind=InvalidInputError):
    def files():
        return {path: path.read_bytes() for path in target.parent.iterdir() if path.is_file()}

    before = files()
    with pytest.raises(kind, match=cause):
        run_job(given, source, target, unused)
    assert files() == before


@pytest.mark.parametrize("lines", [[*LINES[:-1], request(2, seed=3)], [*LINES, request(3)], [b"", *LINES]])
def test_another_input_is_refused(model, source, target, begun, lines):
    refused(config(model), write_lines(source, lines), target, "was begun with another input")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json", "chat_template.jinja"])
def test_a_model_with_one_byte_changed_is_refused(model, source, target, begun, tmp_path, name):
    path = shutil.copytree(model, tmp_path / "copy") / name
    data = bytearray(path.read_bytes() if path.exists() else b"new")
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    refused(config(path.parent), source, target, rf"another model \(it differs in {name}\)")


@pytest.mark.parametrize(
    "setting",
    [
        {"quantization": "int8"},
        {"kv_cache_dtype": "float32"},
        {"max_model_len": 64},
        {"backend": "reference"},
        {"backend_options": {"isa": "portable"}},
        {"a_later_setting": 1},
    ],
)
def test_a_setting_that_changes_the_output_is_refused(model, source, target, begun, setting):
    refused(config(model, **setting), source, target, f"was begun with {next(iter(setting))} ")


def test_another_name_or_adapter_is_refused(model, source, target, begun, tmp_path):
    refused(attrs.evolve(config(model), name="other"), source, target, 'served_model_name "tiny", not "other"')
    adapters = {"sql": str(save_adapter(tmp_path / "adapter"))}
    refused(attrs.evolve(config(model), adapters=adapters), source, target, "differs in sql:adapter_config.json")


def test_files_may_move_and_speed_settings_may_change(model, source, target, begun, tmp_path):
    folder = shutil.copytree(model, tmp_path / "moved")
    (folder / "in.json").write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    target.rename(folder / "out.json")
    Path(f"{target}.job").rename(folder / "out.json.job")
    faster = config(
        folder, backend="cpu:0", threads=2, max_num_seqs=3, speculative={"method": "ngram"}, quantization=None
    )
    run_job(faster, folder / "in.json", folder / "out.json", echo)
    assert (folder / "out.json").read_bytes() == begun


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (lambda rows: rows[1:], 1),
        (lambda rows: [rows[0], *rows], 2),
        (lambda rows: [rows[0], rows[1][:60] + b"\n", *rows[2:]], 2),
        (lambda rows: [rows[0], bytes(len(rows[1])), *rows[2:]], 2),
        (lambda rows: [*rows[:2], b"my notes"], 3),
        (lambda rows: [*rows, b"my notes"], 6),
    ],
)
def test_an_output_that_was_edited_is_left_alone(model, source, target, begun, edit, line):
    target.write_bytes(b"".join(edit(begun.splitlines(keepends=True))))
    refused(config(model), source, target, f"differs from what its job wrote, at line {line}:")


def test_a_job_file_of_another_format_or_a_damaged_one_is_named(model, source, target, begun):
    path = Path(f"{target}.job")
    fields = json.loads(path.read_text())
    assert fields["tokenplane_batch_format"] == 1
    path.write_text(json.dumps({"tokenplane_batch_format": 2}))
    refused(config(model), source, target, "has format 2, and this release reads format 1", UnsupportedError)
    for text in ("{", "[]", "5", json.dumps(fields | {"files": 1}), json.dumps({"tokenplane_batch_format": 1})):
        path.write_text(text)
        refused(config(model), source, target, r"out\.jsonl\.job is damaged")


def test_a_file_that_is_not_its_output_is_never_written(model, source, target, tmp_path):
    write_lines(source, LINES)
    refused(config(model), source, source, "is the input")
    os.link(source, tmp_path / "link")
    refused(config(model), source, tmp_path / "link", "is the input")
    os.mkfifo(tmp_path / "pipe")
    refused(config(model), source, tmp_path / "pipe", "not a regular file")
    target.write_text("a thesis")
    refused(config(model), source, target, "exists, and no job file")
    target.rename(f"{target}.job")
    refused(config(model), source, target, "exists, and is no job file")


def test_deleting_the_output_starts_again(model, source, target, begun):
    target.unlink()
    run_job(config(model, quantization="int8"), write_lines(source, [request(9)]), target, echo)
    assert [record["custom_id"] for record in read_records(target)] == ["id-9"]


def test_a_second_job_on_one_output_is_refused_under_any_name(model, source, target, begun, tmp_path):
    (tmp_path / "alias").symlink_to(target)

    def contested(work):
        for record in echo(work):
            for name in (target, tmp_path / "alias"):
                refused(config(model), source, name, "another job is writing", TokenplaneError)
            yield record

    run_job(config(model), source, target, contested)
    assert target.read_bytes() == begun


def test_an_output_that_is_deleted_meanwhile_is_not_called_complete(model, source, target, begun):
    def deleting(work):
        target.unlink()
        return echo(work)

    with pytest.raises(TokenplaneError, match="was moved or deleted"):
        run_job(config(model), source, target, deleting)


def test_a_job_that_cannot_start_leaves_no_file(model, source, target):
    refused(
        config(model, max_model_len=10**9),
        write_lines(source, LINES),
        target.with_name("a" * 300),
        "too long",
        TokenplaneError,
    )
    with pytest.raises(InvalidInputError, match="max_model_len"):
        run_job(config(model, max_model_len=10**9), source, target)
    assert list(target.parent.iterdir()) == [source]
