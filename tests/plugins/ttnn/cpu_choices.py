"""Prints a text's token ids and the cpu backend's top token after each. Run in the main environment."""

import json
import sys
from pathlib import Path

from tokenplane_engine import LLM, SamplingParams

if __name__ == "__main__":
    model, text = sys.argv[1], Path(sys.argv[2]).read_text()
    with LLM(model, backend="cpu", fallback=False, threads=1) as llm:
        (result,) = llm.generate([text[:2000]], SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1))
    print(json.dumps([result.prompt_token_ids, [max(row, key=row.get) for row in result.prompt_logprobs[1:]]]))
