"""Finding and reading a model's files."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.tiny_models import edit_json, greedy, save_model
from tokenplane import InvalidInputError, OutOfMemoryError, TokenplaneError, UnsupportedError

FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
HELLO = [{"role": "user", "content": "héllo"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_result(open_llm, editable, encoding):
    for path in (editable / name for name in FILES):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert open_llm(editable).chat(HELLO, greedy(4)) == open_llm().chat(HELLO, greedy(4))


@pytest.mark.parametrize("name", [*FILES, "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(open_llm, editable, name, kept):
    data = (editable / name).read_bytes()
    (editable / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(InvalidInputError, match=name):
        open_llm(editable)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(open_llm, editable, name):
    (editable / name).unlink()
    with pytest.raises(InvalidInputError, match=name):
        open_llm(editable)


@pytest.mark.parametrize(("name", "kind"), [("pytorch_model.bin", "pickled"), ("q4.gguf", "GGUF")])
def test_other_weight_formats_are_refused_by_name(open_llm, editable, name, kind):
    (editable / "model.safetensors").rename(editable / name)
    for model in (editable, editable / name):
        with pytest.raises(UnsupportedError, match=kind):
            open_llm(model)


def test_integer_tensors_are_refused(open_llm, editable):
    tensors = load_file(editable / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, editable / "model.safetensors")
    with pytest.raises(UnsupportedError, match=r"lm_head.weight .* I8"):
        open_llm(editable)


def test_an_index_cannot_name_a_file_outside_its_folder(open_llm, tmp_path):
    folder = save_model(tmp_path / "model", shard="100KB")
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "../model.safetensors"})
    with pytest.raises(InvalidInputError, match="not a safetensors file beside it"):
        open_llm(folder)


def test_a_folder_that_does_not_exist_is_named(open_llm, tmp_path):
    with pytest.raises(InvalidInputError, match="no model folder"):
        open_llm(str(tmp_path / "absent"))


def test_a_model_with_no_tokenizer_runs_token_ids(open_llm, editable):
    (editable / "tokenizer.json").unlink()
    text, ids = open_llm(editable).generate(["hello", [1, 2]], greedy(3), return_errors=True)
    assert "tokenizer.json" in str(text)
    assert ids.outputs[0].token_ids == open_llm().generate([1, 2], greedy(3))[0].outputs[0].token_ids


def test_a_generation_setting_that_we_lack_is_refused(open_llm, editable):
    edit_json(editable / "generation_config.json", no_repeat_ngram_size=3)
    with pytest.raises(UnsupportedError, match="no_repeat_ngram_size"):
        open_llm(editable)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("memory", "named"), [(100_000, "weights need"), (2_000_000, "KV cache")])
def test_too_little_memory_is_an_error(open_llm, backend, memory, named):
    with pytest.raises(OutOfMemoryError, match=named):
        open_llm(backend=backend, backend_options={"memory_bytes": memory})


@pytest.fixture
def hub(monkeypatch, editable, tmp_path):
    """A hub whose one model is `editable`, and an empty cache. Gives the names of the files downloaded."""
    repository, downloaded = tmp_path / "cache/models--org--tiny", []
    (repository / "refs").mkdir(parents=True)

    def download(name, file, revision):
        if revision is None:  # The main branch has moved on each time that it is asked for.
            (repository / "refs/main").write_text(revision := f"commit{len(downloaded)}")
        (path := repository / "snapshots" / revision / file).parent.mkdir(parents=True, exist_ok=True)
        downloaded.append(file)
        return str(shutil.copy(editable / file, path))

    def files(name):
        return sorted(str(path.relative_to(editable)) for path in editable.rglob("*") if path.is_file())

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return downloaded


@pytest.mark.parametrize("changes", [{"num_local_experts": 8}, {"quantization_config": {"quant_method": "gptq"}}])
def test_an_unsupported_hub_model_is_refused_before_its_weights_download(open_llm, hub, editable, changes):
    edit_json(editable / "config.json", **changes)
    with pytest.raises(UnsupportedError):
        open_llm("org/tiny")
    assert sorted(hub) == FILES


def test_a_gguf_hub_model_is_refused_before_anything_downloads(open_llm, hub, editable):
    (editable / "model.safetensors").rename(editable / "model.gguf")
    with pytest.raises(UnsupportedError, match="GGUF"):
        open_llm("org/tiny")
    assert hub == []


def test_a_cached_model_downloads_once_and_then_works_offline(open_llm, hub, editable, tmp_path):
    (editable / "consolidated.safetensors").touch()
    open_llm("org/tiny")
    open_llm("org/tiny")
    assert sorted(hub) == sorted([*FILES, "model.safetensors"])

    def generate(name):
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "tokenplane_engine", "generate", name, "hi", "--max-tokens", "2"]
        return subprocess.run([*command, "--backend", "cpu"], env=environment, capture_output=True, text=True)

    assert generate("org/tiny").returncode == 0
    assert "org/other is not a folder, is not in the cache" in generate("org/other").stderr


def test_a_file_in_a_subfolder_downloads_with_the_rest(open_llm, hub, editable):
    (editable / "additional_chat_templates").mkdir()
    (editable / "additional_chat_templates/tool_use.jinja").write_text("{{ messages[0].content }}")
    open_llm("org/tiny")
    assert sorted(hub) == ["additional_chat_templates/tool_use.jinja", *sorted([*FILES, "model.safetensors"])]


def test_a_download_that_fails_names_the_cause(open_llm, hub, monkeypatch):
    def fail(name, file, revision):
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(TokenplaneError, match="No space left"):
        open_llm("org/tiny")
