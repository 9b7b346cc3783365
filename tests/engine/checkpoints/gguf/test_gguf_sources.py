"""How a GGUF model is named: a file, a folder, or a tag of a repository on the mock hub."""

import os
import shutil

import pytest
from huggingface_hub import constants

from tests.support.mock_hub import NAME, hub_in_use
from tests.support.tiny_gguf import save_gguf
from tests.support.tiny_models import greedy, tokens_of
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.gguf.names import choose_model, tag_of
from tokenplane_engine.checkpoints.source import find_commit, find_model
from tokenplane_engine.inspection.forecast import forecast

PARTS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
DECOYS = ["tiny-Q4_K_S.gguf", "tiny-BF16.gguf", "mmproj-tiny-F16.gguf", "imatrix.gguf", "config.json", "README.md"]


@pytest.fixture
def repository(model, tmp_path):
    """The model as one file and as three, among files that would not load."""
    folder = tmp_path / "repository"
    save_gguf(folder / "Q8_0/tiny-Q8_0.gguf", tmp_path / "twin", split_max_tensors=8)
    shutil.copy(model, folder)
    for name in DECOYS:
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def hub(monkeypatch, repository, tmp_path):
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(repository)
        yield hub


@pytest.fixture
def answer(open_llm):
    return lambda model, **settings: tokens_of(open_llm(model, **settings).generate("Hello", greedy(6)))


def cached(tmp_path):
    files = tmp_path.glob("cache/*/snapshots/*/**/*.*")
    return sorted("/".join(path.relative_to(tmp_path).parts[4:]) for path in files)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("Llama-3.2-1B-Instruct-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b.Q2_K.gguf", "Q2_K"),
        ("qwen2.5-7b-instruct-q5_0-00001-of-00002.gguf", "Q5_0"),
        ("Qwen3-8B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("Model.i1-IQ2_XXS.gguf", "IQ2_XXS"),
        ("IQ4_NL/model-00001-of-00009.gguf", "IQ4_NL"),
        ("gemma_q4_0_it.GGUF", "Q4_0"),
        ("Model-Q4_0_4_8.gguf", "Q4_0_4_8"),
        ("ggml-model-f16.gguf", "F16"),
        ("model-bf16.gguf", "BF16"),
        ("Phi-3-mini-4k-instruct-fp16.gguf", "FP16"),
        ("Model-BF16-Q6_K_L.gguf", "Q6_K_L"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("Model-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("bitnet-TQ1_0.gguf", "TQ1_0"),
        ("seq2seq-faq4.gguf", None),
    ],
)
def test_the_tag_is_read_from_a_files_name(name, tag):
    assert tag_of(name) == tag


@pytest.mark.parametrize(
    ("tag", "files", "chosen"),
    [
        ("Q4_K", ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_K.gguf"], "m-Q4_K.gguf"),
        ("f16", ["m-BF16.gguf", "mmproj-F16.gguf", "m.mmproj-f16.gguf", "mtp-m-F16.gguf", "m-F16.gguf"], "m-F16.gguf"),
        ("Q4_0", ["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"], "m-q4_0.gguf"),
        ("Q4_0", ["imatrix.gguf", "m-Q4_0-imatrix.gguf"], "m-Q4_0-imatrix.gguf"),
        ("m.gguf", ["sub/m.gguf", "sub/am.gguf"], "sub/m.gguf"),
        ("m.gguf", ["sub/m.gguf", "m.gguf"], "m.gguf"),
    ],
)
def test_a_tag_chooses_only_its_own_file(tag, files, chosen):
    assert choose_model(NAME, files, tag) == [chosen]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "2 models that are Q4_0: name one of a-Q4_0.gguf, b-Q4_0.gguf"),
        (["a-F16.gguf", "b-F16.gguf", "c.gguf", "d-Q8_0.gguf"], "one of Q8_0, a-F16.gguf, b-F16.gguf, c.gguf, as in"),
        (["m-Q4_0-00002-of-00002.gguf"], "lacks m-Q4_0-00001-of-00002.gguf"),
        (["model.safetensors"], "no GGUF model at all"),
    ],
)
def test_a_tag_that_names_no_single_whole_model_is_refused(files, cause):
    with pytest.raises(InvalidInputError, match=cause):
        choose_model(NAME, files, "Q4_0")


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_k_m", ["tiny-Q4_K_M.gguf"]), ("tiny-Q4_K_M.gguf", ["tiny-Q4_K_M.gguf"]), ("Q8_0", PARTS), (PARTS[1], PARTS)],
)
def test_a_tag_downloads_only_its_files_and_then_needs_no_network(tag, files, hub, answer, model, tmp_path):
    assert answer(f"{NAME}:{tag}") == answer(model)
    assert (sorted(set(hub.downloaded)), cached(tmp_path)) == (files, files)
    hub.requests.clear()
    assert answer(f"{NAME}:{tag}") == answer(model)
    assert find_commit(f"{NAME}:{tag}", None) == hub.head
    assert hub.requests == []


def test_a_cached_copy_that_lacks_a_part_is_completed(hub, monkeypatch):
    first = find_model(f"{NAME}:Q8_0")
    (last := first.with_name(PARTS[2].partition("/")[2])).resolve().unlink()
    last.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(TokenplaneError, match="is not in the cache"):
            find_model(f"{NAME}:Q8_0")
    hub.downloaded.clear()
    assert find_model(f"{NAME}:Q8_0") == first
    assert hub.downloaded == PARTS[2:]


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_K", f"{NAME}:F16", f"{NAME}:other.gguf"])
def test_a_missing_or_unknown_tag_lists_those_that_there_are(name, hub):
    with pytest.raises(InvalidInputError, match=f"choose one of BF16, Q4_K_M, Q4_K_S, Q8_0, as in {NAME}:Q4_K_M$"):
        find_model(name)
    assert hub.downloaded == []


def test_a_revision_chooses_the_commit(hub, repository, open_llm, tmp_path):
    old = hub.refs["v1"] = hub.head
    save_gguf(repository / "tiny-Q4_K_M.gguf", tmp_path / "twin", metadata={"llama.context_length": 512})
    hub.publish(repository)
    assert find_commit(f"{NAME}:Q4_K_M", "v1") == old
    assert hub.downloaded == []
    opened = [open_llm(f"{NAME}:Q4_K_M", revision=revision) for revision in ("v1", None, old)]
    assert [(llm.commit, llm.max_model_len) for llm in opened] == [(old, 1024), (hub.head, 512), (old, 1024)]
    with pytest.raises(InvalidInputError, match="no revision 'v2'"):
        open_llm(f"{NAME}:Q4_K_M", revision="v2")


def test_a_model_that_cannot_run_is_refused_before_it_downloads(hub, repository, open_llm, tmp_path):
    save_gguf(repository / "tiny-BF16.gguf", tmp_path / "twin", architecture="rwkv7")
    hub.publish(repository)
    with pytest.raises(UnsupportedError, match="rwkv7"):
        open_llm(f"{NAME}:BF16")
    with pytest.raises(InvalidInputError, match=r"tiny-Q4_K_S\.gguf is not a GGUF file"):
        open_llm(f"{NAME}:Q4_K_S")
    assert cached(tmp_path) == []


def test_inspect_reads_only_the_headers_from_the_hub(hub, model, tmp_path):
    starts = {name: len(data) // 3 for name, data in hub.commits[hub.head].items()}
    hub.send_body = lambda name, data, write: write(data[: starts[name]])  # The rest never comes.
    remote, local = (forecast(name, backend="cpu") for name in (f"{NAME}:Q8_0", model))
    assert remote["runs"]
    assert (remote["gguf_bytes"], remote["memory_bytes"]) == (local["gguf_bytes"], local["memory_bytes"])
    assert cached(tmp_path) == []


def test_a_header_that_stops_arriving_is_a_failed_download(hub, open_llm):
    hub.send_body = lambda name, data, write: write(data[:1000])
    with pytest.raises(TokenplaneError, match="did not download"):
        open_llm(f"{NAME}:Q4_K_M")


def test_a_local_folder_needs_a_tag_only_if_it_holds_several_models(repository, model):
    with pytest.raises(InvalidInputError, match="choose one of BF16, Q4_K_M, Q4_K_S"):
        find_model(repository)
    assert find_model(f"{repository}:q8_0") == repository / PARTS[0]
    assert find_model(repository / "Q8_0") == repository / PARTS[0]
    for name in ("tiny-Q4_K_S.gguf", "tiny-BF16.gguf"):
        (repository / name).unlink()
    assert find_model(repository) == repository / model.name
    for name in (model.name, "config.json"):
        (repository / name).unlink()
    assert find_model(repository) == repository / PARTS[0]
    shutil.rmtree(repository / "Q8_0")
    with pytest.raises(UnsupportedError, match="only goes with a model, such as an mmproj"):
        find_model(repository)


def test_a_checkpoint_wins_over_a_gguf_file_beside_it(editable, model):
    shutil.copy(model, editable)
    assert find_model(editable) == editable
    assert find_model(f"{editable}:Q4_K_M") == editable / model.name


@pytest.mark.parametrize("name", ["sha256-6a0746a1ec1a", "my model [1]: é.GGUF"])
def test_a_file_may_have_any_name(name, model, answer, tmp_path):
    assert answer(str(shutil.copy(model, tmp_path / name))) == answer(model)


def test_what_cannot_be_a_model_is_refused_without_the_hub(model, tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "notes.txt").touch()
    for name, cause in (("absent.gguf", "no file"), ("pipe.gguf", "regular file"), ("notes.txt", "not GGUF")):
        with pytest.raises(InvalidInputError, match=cause):
            find_model(tmp_path / name)
    for name in (model, f"{model.parent}:Q4_K_M"):
        with pytest.raises(InvalidInputError, match="leave the revision out"):
            find_model(name, revision="v1")
