"""Answers a question about a picture. transformers runs Qwen3-VL's vision tower, and Tokenplane its language model.

pip install torch transformers pillow
python examples/qwen3_vl.py Qwen/Qwen3-VL-2B-Instruct picture.jpg "What is this?"
"""

import sys

import torch
import transformers
from PIL import Image

from tokenplane_engine import LLM, Prompt, SamplingParams


def picture_prompt(
    model: transformers.Qwen3VLModel, ids: list[int], pixels: torch.Tensor, grid: torch.Tensor
) -> Prompt:
    """`ids` has one image token for each of the tower's outputs."""
    tokens = torch.tensor([ids])
    is_image = tokens == model.config.image_token_id
    with torch.no_grad():
        seen = model.visual(pixels.to(model.visual.dtype), grid_thw=grid)
    positions, _ = model.get_rope_index(tokens, mm_token_type_ids=is_image.int(), image_grid_thw=grid)
    return Prompt(
        token_ids=ids,
        embeddings=seen.pooler_output.float(),
        embedding_mask=is_image[0],
        deepstack=[feature.float() for feature in seen.deepstack_features],
        positions=positions[:, 0],
    )


def main(name: str, picture: str, question: str) -> None:
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(name).model
    del model.language_model
    image = transformers.Qwen2VLImageProcessorPil.from_pretrained(name)(Image.open(picture), return_tensors="pt")
    places = int(image.image_grid_thw.prod()) // model.visual.spatial_merge_size**2
    content = f"<|vision_start|>{'<|image_pad|>' * places}<|vision_end|>{question}"
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, return_dict=False
    )
    prompt = picture_prompt(model, ids, image.pixel_values, image.image_grid_thw)
    with LLM(name) as llm:
        for piece in llm.stream(prompt, SamplingParams(max_tokens=64)):
            print(piece.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
