"""Chats with pictures, against transformers' processors and models."""

import json
import shutil

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from examples import pictures as example
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.published import published_files
from tests.support.stand_ins import Rigid
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_gguf import save_gguf
from tests.support.tiny_models import edit_json, greedy, oracle_logprobs
from tests.support.tiny_picture_models import (
    SIZE,
    answering,
    assert_as_transformers,
    draw,
    expected_logprobs,
    load_model,
    processed,
    says,
    url_part,
)
from tokenplane import LoraCacheConfig, TokenplaneError, UnsupportedError
from tokenplane_engine import LLM, build
from tokenplane_engine.models.families.qwen3_vl_tower import ScalingProcessor
from tokenplane_engine.models.families.smolvlm import TilingProcessor
from tokenplane_engine.models.validation import validate
from tokenplane_engine.pictures.picture import Picture

EXACT = {"kv_cache_dtype": "float32", "fallback": False}
IMAGES = [draw(30, 47), draw(90, 21, seed=1), draw(5, 7, seed=2)]
CHAT = [
    {"role": "system", "content": "Look."},
    says("One: ", IMAGES[0], IMAGES[1], " and two."),
    {"role": "assistant", "content": "Yes."},
    says(IMAGES[2], "Three?"),
]
ONE = [says(IMAGES[0], "What?")]


class RigidWithEncoders(Rigid):
    contract_version = 2


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("idefics3", "cpu"),
        ("smolvlm", RigidWithEncoders),
        pytest.param("qwen3_vl", "reference", marks=pytest.mark.slow),
        ("qwen3_vl", "cpu"),
        pytest.param("qwen3_vl", RigidWithEncoders, marks=pytest.mark.slow),
        pytest.param("qwen3_5", "cpu", marks=pytest.mark.slow),
    ],
)
def test_several_pictures_among_text_match_transformers(open_llm, picture_model, family, backend):
    folder = picture_model(family)
    assert_as_transformers(open_llm(folder, backend=backend, max_num_batched_tokens=64, **EXACT), folder, CHAT, IMAGES)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False, "resample": 2, "do_normalize": False}),
        pytest.param(
            "idefics3", {"do_resize": False, "rescale_factor": 0.002, "image_mean": 0.1}, marks=pytest.mark.slow
        ),
        pytest.param(
            "idefics3",
            {"size": {"height": 20, "width": 50}, "do_rescale": False, "image_std": 200},
            marks=pytest.mark.slow,
        ),
        ("qwen3_vl", {"min_pixels": 64, "max_pixels": 640}),
    ],
    ids=str,
)
def test_the_processors_settings_are_honoured(open_llm, picture_model, family, settings):
    folder = picture_model(family)
    assert_as_transformers(open_llm(folder, mm_processor_kwargs=settings, **EXACT), folder, ONE, IMAGES[:1], **settings)


def test_settings_inside_processor_config_take_precedence(open_llm, editable_smol):
    settings = json.loads((editable_smol / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 36}}
    (editable_smol / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_as_transformers(open_llm(editable_smol, **EXACT), editable_smol, ONE, IMAGES[:1])


def test_pictures_of_any_shape_are_cut_as_transformers_cuts_them():
    sizes = [(1, 1), (1, 150), (131, 2), (64, 64), *np.random.default_rng(0).integers(1, 160, (25, 2)).tolist()]
    tiling = {"size": {"longest_edge": 63}, "max_image_size": {"longest_edge": 16}}
    scaling = {"size": {"shortest_edge": 400, "longest_edge": 4000}, "patch_size": 4}
    for height, width in sizes:
        image = draw(height, width)
        tiles = validate(tiling, TilingProcessor).tiles(Picture.of_image(image))
        expected = transformers.Idefics3ImageProcessorPil(**tiling)(image, do_rescale=False, do_normalize=False)
        np.testing.assert_array_equal(np.stack(tiles).transpose(0, 3, 1, 2), expected.pixel_values[0])

        processor = validate(scaling, ScalingProcessor)
        (tile,) = processor.tiles(Picture.of_image(image))
        expected = transformers.Qwen2VLImageProcessorPil(**scaling, temporal_patch_size=1)(image)
        np.testing.assert_array_equal(processor.patches(tile, 4, 2).reshape(-1, 48), expected.pixel_values)


def test_a_photo_is_scaled_to_4096_tokens_or_fewer_unless_more_are_asked_for():
    published = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}

    def grid(low_detail=False, **asked):
        photo = Picture(digest=b"", height=3024, width=4032, low_detail=low_detail, source=b"")
        return validate(ScalingProcessor.within_limits(published) | asked, ScalingProcessor).layout(photo, "x").grid

    assert grid() == (55, 73)  # 64 * sqrt(3 / 4) and 64 * sqrt(4 / 3), rounded down.
    assert grid(low_detail=True) == (13, 18)
    assert grid(max_pixels=16777216) == (94, 126)


def test_low_detail_is_one_tile(open_llm, smol):
    chat = [says(url_part(IMAGES[0], detail="low"))]
    assert_as_transformers(open_llm(smol, **EXACT), smol, chat, IMAGES[:1], do_image_splitting=False)


@pytest.mark.slow
def test_an_adapter_of_the_language_model_takes_pictures_and_one_of_the_tower_only_text(open_llm, smol, tmp_path):
    llm = open_llm(smol, max_lora_rank=8, lora_cache=[LoraCacheConfig(memory_type="device", dtype="float32")], **EXACT)
    text = save_adapter(
        smol, tmp_path / "text", load=load_model, target_modules=r".*text_model.*\.v_proj", copies=False
    )
    (output,) = llm.chat(ONE, answering(1, logprobs=SIZE), lora=text)[0].outputs
    expected = expected_logprobs(adapted(smol, text, load_model), processed(smol, ONE, IMAGES[:1]), output.token_ids)
    np.testing.assert_allclose([output.logprobs[0][token] for token in range(SIZE)], expected[0], atol=3e-4)

    both = save_adapter(smol, tmp_path / "both", load=load_model, target_modules=["v_proj"], copies=False)
    (output,) = llm.generate([[1, 2, 3]], greedy(1, logprobs=SIZE), lora=both)[0].outputs
    expected = oracle_logprobs(adapted(smol, both, load_model), [1, 2, 3])
    np.testing.assert_allclose([output.logprobs[0][token] for token in range(SIZE)], expected[-1], atol=3e-4)
    with pytest.raises(UnsupportedError, match="adapter that changes the vision tower"):
        llm.chat(ONE, lora=both)


def test_an_engine_folder_keeps_the_tower_and_checks_it_for_the_first_picture(open_llm, qwen, tmp_path):
    build(qwen, engine := tmp_path / "engine", backend="cpu")
    assert_as_transformers(open_llm(engine, **EXACT), qwen, ONE, IMAGES[:1])

    data = (engine / "tower.safetensors").read_bytes()
    (engine / "tower.safetensors").write_bytes(data[:-4] + bytes(4))
    llm = open_llm(engine)
    with pytest.raises(TokenplaneError, match=r"tower\.safetensors is not as it was built") as caught:
        llm.chat(ONE)
    assert type(caught.value) is TokenplaneError  # A server answers 500.
    assert llm.generate([[1, 2]], greedy(2))[0].outputs[0].token_ids


def test_an_engine_folder_without_a_tower_says_to_build_it_again(open_llm, editable_smol, tmp_path):
    (editable_smol / "preprocessor_config.json").unlink()
    build(editable_smol, tmp_path / "engine", pack=False)
    with pytest.raises(UnsupportedError, match="built without a vision tower: build it again"):
        open_llm(tmp_path / "engine").chat(ONE)


def test_a_gguf_file_refuses_pictures_by_name(open_llm, tmp_path):
    save_gguf(tmp_path / "model.gguf", tmp_path / "twin")
    with pytest.raises(UnsupportedError, match="it is a GGUF file, which has no vision tower"):
        open_llm(tmp_path / "model.gguf", chat_template="{{ messages }}").chat(ONE)


def test_a_hub_model_gets_its_processors_files_even_if_the_rest_is_cached(open_llm, smol, tmp_path, monkeypatch):
    with hub_in_use(monkeypatch, tmp_path) as hub:
        hub.publish(smol)
        snapshot_download(NAME, ignore_patterns="*processor_config.json", cache_dir=tmp_path, endpoint=hub.url)
        assert open_llm(NAME).chat_prompt(ONE) == open_llm(smol).chat_prompt(ONE)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("preprocessor_config.json", {"resample": 9}, "resample cannot be 9"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "image_std cannot be"),
        ("preprocessor_config.json", {"image_mean": [0, float("nan"), 0]}, "image_mean must be finite"),
        ("preprocessor_config.json", {"image_processor_type": "CLIPImageProcessor"}, "image_processor_type 'CLIP"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 20}}, "max_image_size must"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 20}}, "size must have"),
        ("preprocessor_config.json", {"image_seq_len": 5}, "image_seq_len must be the tower's, 4"),
        ("config.json", {"image_token_id": 5}, "image_token_id 5"),
        ("config.json", {"scale_factor": 4}, r"proj\.weight has shape"),
        ("preprocessor_config.json", None, r"preprocessor_config\.json is not valid JSON"),
    ],
)
def test_a_fault_in_the_towers_files_refuses_pictures_and_leaves_text(open_llm, editable_smol, file, changes, named):
    if changes:
        edit_json(editable_smol / file, **changes)
    else:
        (editable_smol / file).write_text("{")
    llm = open_llm(editable_smol)
    assert len(llm.generate("Hi", greedy(2))[0].outputs[0].token_ids) == 2
    with pytest.raises(UnsupportedError, match=f"pictures are not supported for this model: .*{named}") as caught:
        llm.chat(ONE)
    assert str(editable_smol) not in str(caught.value)
    with pytest.raises(TokenplaneError, match=f"cannot take pictures: .*{named}"):
        open_llm(editable_smol, limit_mm_per_prompt={"image": 1})


@pytest.mark.slow
def test_a_warm_up_loads_the_tower_so_that_its_files_may_go(open_llm, smol, editable_smol):
    llm = open_llm(editable_smol, **EXACT)
    llm.warmup()
    shutil.rmtree(editable_smol)
    assert_as_transformers(llm, smol, ONE, IMAGES[:1])


def test_the_example_answers_as_transformers_does(smol, tmp_path, capsys):
    IMAGES[0].save(tmp_path / "a.png")
    example.main(str(smol), "What?", str(tmp_path / "a.png"))
    inputs = processed(smol, ONE, IMAGES[:1])
    answer = load_model(smol).generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(smol)
    expected = tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")
    assert expected
    assert capsys.readouterr().out.startswith(expected)


@pytest.mark.slow
def test_qwens_published_template_takes_pictures_from_users_and_tools(open_llm, picture_model, tmp_path):
    folder = shutil.copytree(picture_model("qwen3_5"), tmp_path / "model")
    shutil.copy(published_files() / "Qwen3.5-4B.jinja", folder / "chat_template.jinja")
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    chat = [*CHAT[:2], {"role": "assistant", "content": "", "tool_calls": [call]}, says(IMAGES[2], role="tool")]
    assert_as_transformers(open_llm(folder, **EXACT), folder, chat, IMAGES)


@pytest.mark.slow
def test_trained_smolvlm_matches_transformers():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((200, 30, 440, 270), fill="red")
    chat = [says(image, "What colour is the circle?")]
    settings = {"size": {"longest_edge": 1024}}  # Two tiles, and the whole picture.
    with LLM(name, backend="cpu", mm_processor_kwargs=settings, **EXACT) as llm:
        (result,) = llm.chat(chat, greedy(6, logprobs=20, ignore_eos=False))
    (output,) = result.outputs
    assert "red" in output.text.lower()

    folder = snapshot_download(name, local_files_only=True, allow_patterns="config.json")
    inputs = processed(folder, chat, [image], **settings)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = expected_logprobs(load_model(folder), inputs, output.token_ids)
    for found, row in zip(output.logprobs, expected, strict=True):
        np.testing.assert_allclose(list(found.values()), row[list(found)], atol=1e-3)
