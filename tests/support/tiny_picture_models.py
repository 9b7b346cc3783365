"""Tiny random models that take pictures, pictures drawn for them, and transformers' results for a chat with those."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tiny_models import HYBRIDS, SIZES, VOCAB, byte_tokenizer, edit_json, greedy, save_random
from tests.support.tiny_vision_model import TOWER

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}|{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_TOKENS]
IMAGE_TOKEN = VOCAB
SIZE = VOCAB + len(SMOL_TOKENS)
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


def save_picture_model(folder, family):
    text = SIZES | {"vocab_size": SIZE}
    if family in ("idefics3", "smolvlm"):
        vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        keys = {
            "vision_config": vision | {"image_size": 18, "patch_size": 4}
        }  # As in SmolVLM 2.2B, some pixels are left.
        text |= {"model_type": "llama", "head_dim": 32}
        sizes = {"size": {"longest_edge": 54}, "max_image_size": {"longest_edge": 18}}
        processor = transformers.Idefics3ImageProcessorPil(**sizes, **_COLOURS)
        tokens, picture = SMOL_TOKENS, "<image>"
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        text |= {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": rope}
        keys = {"vision_config": TOWER | {"deepstack_visual_indexes": [0, 2]}}
        if family == "qwen3_5":
            rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
            text |= HYBRIDS["qwen3_5_text"]
            keys = {"vision_config": TOWER}
        area = {"shortest_edge": 256, "longest_edge": 2560}
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=area, **_COLOURS)
        tokens, picture = QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"
    config = transformers.AutoConfig.for_model(family, text_config=text, image_token_id=IMAGE_TOKEN, **keys)
    save_random(transformers.AutoModelForImageTextToText.from_config(config), folder)
    processor.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("PICTURE", picture))
    return folder


def draw(height, width, seed=0):
    """A picture of noise, in which every pixel counts."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    """The start of a PNG of that size, with none of its pixels."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"")


def url_part(picture, **more):
    """The part of a message for a Pillow image, or for a file's bytes."""
    data = picture if isinstance(picture, bytes) else saved(picture)
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode(), **more},
    }


def says(*contents, role="user", picture=url_part):
    """A message of texts, pictures and ready parts."""

    def part(content):
        if isinstance(content, str):
            return {"type": "text", "text": content}
        return content if isinstance(content, dict) else picture(content)

    return {"role": role, "content": [part(content) for content in contents]}


def load_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def processed(folder, messages, images, **settings):
    """The inputs that transformers' model takes for a chat."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    shown = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    text = tokenizer.apply_chat_template(shown, add_generation_prompt=True, tokenize=False)
    if "<image>" in text:
        image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **settings)
        config = transformers.AutoConfig.from_pretrained(folder)
        per_side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=per_side**2)
        return dict(processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt"))
    # Qwen3VLProcessor needs torchvision, for videos.
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **settings)(images, return_tensors="pt")
    first, *rest = text.split("<|image_pad|>")
    for grid, after in zip(pixels.image_grid_thw, rest, strict=True):
        first += "<|image_pad|>" * (int(grid.prod()) // 4) + after
    return {**pixels, "input_ids": tokenizer(first, add_special_tokens=False, return_tensors="pt").input_ids}


def expected_logprobs(model, inputs, new):
    """[len(new), vocabulary]: what the model thinks before each of the `new` tokens."""
    ids = torch.cat([inputs["input_ids"], torch.tensor([new[:-1]], dtype=torch.long)], dim=1)
    more = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    if "image_grid_thw" in more:
        more["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
    with torch.no_grad():
        return model(input_ids=ids, **more).logits[0, -len(new) :].double().log_softmax(-1).numpy()


def answering(count, **more):
    """Greedy settings under which the model never says an image token, which transformers would refuse."""
    return greedy(count, logit_bias={IMAGE_TOKEN: -100}, **more)


def assert_as_transformers(llm, folder, messages, images, **settings):
    (result,) = llm.chat(messages, answering(4, logprobs=SIZE))
    (output,) = result.outputs
    inputs = processed(folder, messages, images, **settings)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    found = [[row[token] for token in range(SIZE)] for row in output.logprobs]
    np.testing.assert_allclose(found, expected_logprobs(load_model(folder), inputs, output.token_ids), atol=2e-4)
