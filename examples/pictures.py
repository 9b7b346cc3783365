"""Answers a question about some pictures.

python examples/pictures.py HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" photo.jpg
"""

import sys

from PIL import Image

from tokenplane_engine import LLM, SamplingParams


def main(model: str, question: str, *files: str) -> None:
    pictures = [{"type": "image_pil", "image_pil": Image.open(file)} for file in files]
    message = {"role": "user", "content": [*pictures, {"type": "text", "text": question}]}
    with LLM(model) as llm:
        for piece in llm.stream(llm.chat_prompt([message]), SamplingParams(temperature=0, max_tokens=64)):
            print(piece.text, end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
