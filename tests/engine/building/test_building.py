"""The commands, and what a build does to the place that it is given."""

import itertools
import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.command import COMMAND, run
from tests.support.paths import ROOT
from tests.support.tiny_models import edit_json, greedy
from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine import BuilderConfig
from tokenplane_engine.building.placing import workspace

# Builds in a child that dies at its n-th change to the file system, for each n that it is given.
KILLER = """
import os, signal, sys
from tokenplane_engine import BuilderConfig, build

def die_at(left):
    def hook(event, arguments):
        nonlocal left
        if event in ("os.rename", "os.mkdir", "os.rmdir") or (event == "open" and "w" in str(arguments[1])):
            if (left := left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

build(sys.argv[1], sys.argv[2] + "-first")
for line in sys.stdin:
    if not (child := os.fork()):
        die_at(int(line))
        build(sys.argv[1], sys.argv[2], BuilderConfig(max_batch_size=7))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()} if folder.exists() else None


def test_the_commands_build_from_a_file_and_options_and_show_the_result(tiny, tmp_path):
    keys = {"max_batch_size": 9, "max_input_len": 50.0, "profiling_detailed": True}
    (tmp_path / "limits.json").write_bytes(json.dumps(keys, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    engine = tmp_path / "new" / "engine"
    status, out, err = run(
        "build", tiny, engine, "--config", tmp_path / "limits.json", "--max-num-seqs", 2, "--quantization", "int8"
    )
    assert (status, err) == (0, "")
    assert {"max_batch_size 2", "max_input_len 50", "max_kv_cache_capacity 700", "profiling_detailed true"} <= {
        " ".join(line.split()) for line in out.splitlines()
    }
    shown = " ".join(run("inspect", engine)[1].split())
    for part in ("Weights: int8", "tokens [1, 1] [2, 25] [2, 50]", "generation profile", "Memory needed"):
        assert part in shown


def test_a_kill_at_any_point_leaves_the_old_engine_or_none_or_the_new_one(built, tiny, tmp_path):
    new, old, seen = contents(built(name="new", max_batch_size=7)), contents(engine := built()), []
    command = [sys.executable, "-B", "-c", KILLER, tiny, engine]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for point in itertools.count():
            print(point, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            seen.append([old, None, new].index(contents(engine)))
            if not status:
                break
            assert status == -signal.SIGKILL
            built()
    assert seen == sorted(seen)
    assert set(seen) == {0, 1, 2}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["engine", "engine-first", "new"]


def test_a_full_disk_leaves_the_old_engine(built, tiny, tmp_path):
    before = contents(engine := built())
    done = subprocess.run(
        [*COMMAND, "build", tiny, engine, "--max-batch-size", "7"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert (done.returncode, done.stderr) == (1, f"error: cannot build {engine}: File too large. It is as it was\n")
    assert contents(engine) == before
    assert list(tmp_path.iterdir()) == [engine]


def test_only_an_engine_or_an_empty_folder_is_replaced(built, open_llm, editable, tmp_path):
    before = contents(editable)
    with pytest.raises(InvalidInputError, match="is not an engine"):
        built(editable, editable.name)
    assert contents(editable) == before
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InvalidInputError, match="is a file"):
        built(name="file")
    with pytest.raises(TokenplaneError, match="cannot build"):
        built(name="file/engine")
    (tmp_path / "engine").mkdir()
    running = open_llm(engine := built())
    with pytest.raises(InvalidInputError, match="is an engine already"):
        built(engine, "again")
    (tmp_path / "link").symlink_to(engine)
    assert built(name="link", max_batch_size=1).is_symlink()
    assert running.generate("hi", greedy(3)) == open_llm(engine).generate("hi", greedy(3))
    (engine / "notes.txt").write_text("mine")
    with pytest.raises(InvalidInputError, match=r"notes\.txt is not part of the engine"):
        built()


def test_a_whole_number_may_be_written_as_a_float():
    assert BuilderConfig.from_dict(json.loads('{"max_num_seqs": 8.0, "max_input_len": 1e3}')) == BuilderConfig(
        max_batch_size=8, max_input_len=1000
    )
    for key, value in (("max_batch_size", 8.5), ("max_batch_size", float("inf")), ("eagle_base", 1.0)):
        with pytest.raises(InvalidInputError, match=key):
            BuilderConfig.from_dict({key: value})


def link_template(engine):
    (engine / "chat_template.jinja").rename(engine.parent / "mine.jinja")
    (engine / "chat_template.jinja").symlink_to(engine.parent / "mine.jinja")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda engine: (engine / "chat_template.jinja").write_text("mine"), "chat_template.jinja was edited"),
        (lambda engine: edit_json(engine / "tokenizer_config.json", chat_template="mine"), "tokenizer_config.json was"),
        (lambda engine: edit_json(engine / "generation_config.json", top_k=3), "generation_config.json was edited"),
        (lambda engine: edit_json(engine / "config.json", rms_norm_eps=0.1), "config.json is not as it was built"),
        (lambda engine: (engine / "special_tokens_map.json").write_text("{}"), "special_tokens_map.json is not part"),
        (link_template, "chat_template.jinja is not part"),
    ],
)
def test_building_again_loses_no_edit(built, editable, edit, named):
    (editable / "chat_template.jinja").write_text("the source's")
    edit(engine := built(editable))
    before = contents(engine)
    with pytest.raises(InvalidInputError, match=named):
        built(editable, max_batch_size=1)
    assert contents(engine) == before


def test_building_again_replaces_what_the_user_would_not_lose(built, open_llm, editable):
    engine = built(editable)
    (engine / "model.safetensors").write_bytes(b"damaged")
    edit_json(editable / "generation_config.json", top_k=3)
    for folder in (editable, engine):
        edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}!")
    built(editable)
    assert json.loads((engine / "generation_config.json").read_text())["top_k"] == 3
    assert open_llm(engine).chat_prompt([{"role": "user", "content": "Hi"}]).text == "Hi!"


def test_a_format_1_engine_is_replaced_only_if_its_text_files_are_the_sources(built, tmp_path):
    engine = shutil.copytree(ROOT / "tests/contract/version_1/plain", tmp_path / "engine")
    source = shutil.copytree(engine, tmp_path / "source")
    edit_json(source / "config.json", "tokenplane_engine", "builder_config", "profiles")
    edit_json(engine / "tokenizer_config.json", chat_template="mine")
    with pytest.raises(InvalidInputError, match=r"tokenizer_config\.json may have been edited"):
        built(source)
    shutil.copy(source / "tokenizer_config.json", engine)
    assert json.loads((built(source) / "config.json").read_text())["tokenplane_engine"]["format_version"] == 2


def test_two_builds_of_one_engine_do_not_meet(built, tmp_path):
    with workspace(tmp_path / "engine") as work:
        with pytest.raises(TokenplaneError, match="another build"):
            built()
        assert work.exists()
