"""Models by their hub names: what is downloaded, and when the cache is enough."""

import json
import shutil

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from tests.support.mock_hub import NAME, hub_in_use
from tests.support.tiny_models import edit_json, greedy
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine import SamplingParams

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
BARE = ["config.json", "model.safetensors", "tokenizer.json"]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache/models--org--tiny"


@pytest.fixture
def hub(monkeypatch, editable, cache):
    """A hub whose one model is `editable`, and an empty cache."""
    edit_json(editable / "generation_config.json", repetition_penalty=3.0)
    with hub_in_use(monkeypatch, cache.parent) as hub:
        hub.publish(editable)
        yield hub


@pytest.fixture
def answer(open_llm):
    """A reply that depends on the template and on the sampling defaults."""
    return lambda model: open_llm(model).chat(HELLO, SamplingParams(max_tokens=30))


def fetch(hub, names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)
    hub.requests.clear()
    hub.downloaded.clear()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_model_downloads_once_and_then_needs_no_network(hub, editable, answer):
    (editable / "consolidated.safetensors").touch()
    (editable / "additional_chat_templates").mkdir()
    (editable / "additional_chat_templates/tool_use.jinja").write_text("{{ messages[0].content }}")
    (editable / "chat_template.jinja").write_text("{{ messages[0].content }}:")
    hub.publish(editable)
    assert answer(NAME) == answer(editable)
    assert sorted(hub.downloaded) == ["additional_chat_templates/tool_use.jinja", "chat_template.jinja", *FILES]
    hub.requests.clear()
    assert answer(NAME) == answer(editable)
    assert hub.requests == []


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_partial_cache_is_completed_from_its_own_commit(hub, editable, answer, is_mirror):
    hub.is_mirror = is_mirror
    (editable / "chat_template.jinja").write_text("{{ messages[0].content }}:")
    hub.publish(editable)
    expected = answer(editable)
    fetch(hub, BARE)
    (editable / "chat_template.jinja").unlink()
    edit_json(editable / "generation_config.json", repetition_penalty=1.0)
    hub.publish(editable)

    assert answer(NAME) == expected != answer(editable)
    assert sorted(hub.downloaded) == ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]
    hub.requests.clear()
    assert answer(NAME) == expected
    assert hub.requests == []


@pytest.mark.parametrize("cached", [[], BARE], ids=["empty", "partial"])
def test_a_file_that_the_repository_lacks_is_known_to_be_absent(hub, editable, answer, monkeypatch, caplog, cached):
    (editable / "generation_config.json").unlink()
    hub.publish(editable)
    fetch(hub, cached)
    answer(NAME)
    go_offline(monkeypatch)
    assert answer(NAME) == answer(editable)
    assert not caplog.text
    assert huggingface_hub.try_to_load_from_cache(NAME, "generation_config.json") is huggingface_hub._CACHED_NO_EXIST


@pytest.mark.parametrize("lacking", ["generation_config.json", "tokenizer_config.json"])
def test_a_partial_cache_is_refused_offline(hub, open_llm, monkeypatch, lacking):
    fetch(hub, [name for name in FILES if name != lacking])
    go_offline(monkeypatch)
    with pytest.raises(TokenplaneError, match=f"lacks {lacking}, and the hub gave no answer"):
        open_llm(NAME)


def test_a_cache_with_no_record_of_absent_files_works_offline_and_says_what_it_assumes(
    hub, editable, answer, monkeypatch, caplog
):
    fetch(hub, FILES)
    go_offline(monkeypatch)
    assert answer(NAME) == answer(editable)
    assert "chat_template.jinja" in caplog.text


def test_a_cache_that_transformers_filled_needs_no_network(hub, editable, answer):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    hub.requests.clear()
    assert answer(NAME) == answer(editable)
    assert hub.requests == []


def test_a_cache_that_lists_its_commits_files_needs_no_network(hub, editable, cache, answer):
    fetch(hub, FILES)
    (cache / "trees").mkdir()
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in FILES}}
    (cache / f"trees/{hub.head}.json").write_text(json.dumps(listing))
    assert answer(NAME) == answer(editable)
    assert hub.requests == []


def test_a_model_with_no_tokenizer_needs_no_network_either(hub, editable, open_llm):
    (editable / "tokenizer.json").unlink()
    hub.publish(editable)
    open_llm(NAME)
    hub.requests.clear()
    assert open_llm(NAME).generate([1, 2], greedy(3)) == open_llm(editable).generate([1, 2], greedy(3))
    assert hub.requests == []


@pytest.mark.parametrize("changes", [{"num_local_experts": 8}, {"quantization_config": {"quant_method": "hqq"}}])
def test_an_unsupported_model_is_refused_before_its_weights_download(open_llm, hub, editable, changes):
    edit_json(editable / "config.json", **changes)
    hub.publish(editable)
    with pytest.raises(UnsupportedError):
        open_llm(NAME)
    assert "model.safetensors" not in hub.downloaded


def test_pickled_weights_are_refused_before_anything_downloads(open_llm, hub, editable):
    shutil.move(editable / "model.safetensors", editable / "pytorch_model.bin")
    hub.publish(editable)
    with pytest.raises(UnsupportedError, match="pickled"):
        open_llm(NAME)
    assert hub.downloaded == []


def test_an_unknown_name_is_refused_online_and_offline(open_llm, hub, monkeypatch):
    with pytest.raises(InvalidInputError, match="neither a folder nor a model on the hub"):
        open_llm("org/other")
    go_offline(monkeypatch)
    with pytest.raises(TokenplaneError, match="org/other is not a folder, is not in the cache"):
        open_llm("org/other")


def test_a_download_that_fails_names_the_cause(open_llm, hub, monkeypatch):
    def fail(name, file, revision):
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(TokenplaneError, match="No space left"):
        open_llm(NAME)
