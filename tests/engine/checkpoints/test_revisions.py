"""A hub model at a branch, a tag or a commit."""

import shutil

import pytest
import typer
from huggingface_hub import constants

from tests.support.batch_files import config, echo, read_records, request, write_lines
from tests.support.command import run
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.server_process import Server
from tests.support.tiny_models import greedy, save_model
from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine import build
from tokenplane_engine.checkpoints.source import find_commit, find_files, find_model
from tokenplane_engine.frontends.batch.job import run_job
from tokenplane_engine.frontends.cli.app import build_app


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    """A model with other weights than `tiny`."""
    return save_model(tmp_path_factory.mktemp("older"), num_hidden_layers=1)


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny, older):
    """`older` is at the tag v1 and the branch refs/pr/3, and `tiny` at main."""
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.refs["refs/pr/3"] = hub.publish(older, "v1")
        hub.publish(tiny)
        yield hub


def tokens(llm):
    return llm.generate([1, 2, 3], greedy(12))[0].outputs[0].token_ids


@pytest.mark.parametrize("kind", ["v1", "refs/pr/3", "commit"])
def test_a_revision_gives_its_own_weights_and_then_needs_no_network(hub, open_llm, tiny, older, kind):
    commit = hub.refs["v1"]
    revision = commit if kind == "commit" else kind
    expected = [(commit, tokens(open_llm(older))), (hub.head, tokens(open_llm(tiny)))]
    assert expected[0][1] != expected[1][1]

    def open_both():
        return [(llm.commit, tokens(llm)) for llm in (open_llm(NAME, revision=revision), open_llm(NAME))]

    assert open_both() == expected
    hub.requests.clear()
    assert open_both() == expected
    assert open_llm(NAME, revision=commit).commit == commit
    assert hub.requests == []


def test_a_new_name_for_a_cached_commit_downloads_nothing(hub):
    folder = find_model(NAME, revision=hub.refs["v1"])
    hub.downloaded.clear()
    assert find_model(NAME, revision="v1") == folder
    assert hub.downloaded == []


def test_a_revision_that_is_not_cached_is_not_replaced_by_main_offline(hub, monkeypatch):
    find_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TokenplaneError, match="org/tiny at v1 is not a folder, is not in the cache"):
        find_model(NAME, revision="v1")


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("revision", ["v2", "f" * 40])
def test_an_unknown_revision_is_named(hub, open_llm, is_mirror, revision):
    hub.is_mirror = is_mirror
    with pytest.raises(InvalidInputError, match=f"the hub has no revision '{revision}' of org/tiny"):
        open_llm(NAME, revision=revision)


@pytest.mark.parametrize(
    "revision", ["../x", "a/../../b", "/main", "a//b", "a/", ".", "", " ", "a\\b", "a?b", "a\n", "a\0", "a" * 201, 1]
)
def test_a_malformed_revision_is_refused_before_any_request(hub, open_llm, tmp_path, revision):
    for use in (open_llm, lambda name, **given: build(name, tmp_path / "engine", **given)):
        with pytest.raises(InvalidInputError, match="revision must be a branch, a tag or a commit"):
            use(NAME, revision=revision)
    assert hub.requests == []


def test_a_local_folder_has_no_commit_and_takes_no_revision(open_llm, tiny, tmp_path):
    build(tiny, tmp_path / "engine")
    for folder in (tiny, tmp_path / "engine"):
        assert open_llm(folder).commit is None
        with pytest.raises(InvalidInputError, match="is a local folder: leave the revision out"):
            open_llm(folder, revision="main")
    with pytest.raises(InvalidInputError, match="is a local folder"):
        build(tiny, tmp_path / "other", revision="main")


def test_a_branch_that_moves_after_it_was_listed_gives_the_files_of_one_commit(hub, older, tmp_path):
    moved = shutil.copytree(older, tmp_path / "moved")
    (moved / "chat_template.jinja").write_text("{{ messages[0].content }}")
    commit = hub.publish(moved, "next")
    hub.after_listing = lambda: hub.refs.update(main=commit)
    folder = find_model(NAME)
    assert folder.name == commit
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.commits[commit]


def test_a_branch_that_moves_before_the_weights_download_is_not_followed(hub):
    commit = hub.head
    folder = find_model(NAME, check_config=lambda _: hub.refs.update(main=hub.refs["v1"]))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.commits[commit]


def test_a_drafters_files_come_from_the_revision(hub, older):
    folder = find_files(NAME, "drafter", ["config.json", "*.safetensors"], revision="v1")
    assert (folder / "model.safetensors").read_bytes() == (older / "model.safetensors").read_bytes()


def test_a_commit_is_found_without_the_weights_and_remembered(hub, tiny):
    assert find_commit(NAME, "v1") == hub.refs["v1"]
    assert hub.downloaded == ["config.json"]
    hub.requests.clear()
    assert find_commit(NAME, "v1") == hub.refs["v1"]
    assert find_commit(str(tiny), None) is None
    assert hub.requests == []


def test_an_engine_is_built_from_a_revision(hub, open_llm, older, tmp_path):
    status, _, errors = run("build", NAME, tmp_path / "engine", "--revision", "v1")
    assert (status, errors) == (0, f"org/tiny is at commit {hub.refs['v1']}\n")
    assert tokens(open_llm(tmp_path / "engine")) == tokens(open_llm(older))


def test_a_server_logs_and_lists_the_commit(hub, tmp_path):
    with Server(tmp_path, NAME, "--revision", "v1") as server:
        assert f" INFO org/tiny is at commit {hub.refs['v1']}\n" in server.log
        _, listed = server.ask("/v1/models")
    assert [(model["id"], model["commit"]) for model in listed["data"]] == [(NAME, hub.refs["v1"])]


def test_compare_runs_the_revision_each_time(hub):
    status, _, errors = run("compare", NAME, "--backend", "cpu", "--revision", "v1", "--prompt", "hi")
    assert status == 0, errors
    assert errors.count(f"is at commit {hub.refs['v1']}") == errors.count("is at commit") == 3


def test_every_command_that_takes_a_model_takes_a_revision():
    commands = typer.main.get_command(build_app(None)).commands
    parameters = {name: {parameter.name for parameter in command.params} for name, command in commands.items()}
    with_model = {name for name in commands if parameters[name] & {"model", "source"}}
    assert with_model >= {"generate", "chat", "serve", "batch", "bench", "build", "compare"}
    assert {name for name in commands if "revision" in parameters[name]} == with_model


def test_a_batch_job_resumes_only_with_the_files_that_it_began_with(hub, tmp_path):
    source, target = write_lines(tmp_path / "in.jsonl", map(request, range(4))), tmp_path / "out.jsonl"
    run_job(config(NAME, revision="v1"), source, target, echo)
    whole = read_records(target)
    target.write_bytes(target.read_bytes().splitlines(keepends=True)[0])
    with pytest.raises(InvalidInputError, match=r"another model \(it differs in config.json"):
        run_job(config(NAME), source, target, echo)
    run_job(config(NAME, revision=hub.refs["v1"]), source, target, echo)
    assert read_records(target) == whole
