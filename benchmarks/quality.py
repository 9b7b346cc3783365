"""What quantisation costs: mean KL divergence from the unquantised model, which transformers runs in float32."""

from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp_peer
from tokenplane import Array, Buffer, hookimpl
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure

_LENGTH = 512
_PASSAGE = Path(__file__).parents[1] / "tests/data/passage.txt"


class _LogitsTap:
    """An extension that keeps each row of logits that the engine reads."""

    contract_version = 2

    def __init__(self) -> None:
        self.rows: list[Array] = []

    @hookimpl(wrapper=True)
    def read(self, buffer: Buffer):
        data = yield
        if buffer.spec.name == "logits":
            self.rows.append(data.copy())
        return data


def measure_quality(
    folder: Path, cache: Path, precisions: list[str], threads: int
) -> dict[str, dict[str, dict[str, float]]]:
    """For each precision and engine, the divergence in nats and the bytes of the weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # One text of plain prose, and three from the language reference that comes with Python.
    texts = [_PASSAGE.read_text(), *(topics[name] for name in ("exceptions", "execmodel", "import"))]
    samples = [tokenizer(text).input_ids[:_LENGTH] for text in texts]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        truth = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in samples]).log_softmax(-1)
    del model

    def divergence(rows: list[Array]) -> float:
        found = torch.from_numpy(np.concatenate(rows)).log_softmax(-1)
        return float((truth.exp() * (truth - found)).sum(dtype=torch.float64) / len(truth))

    quality = {}
    for precision in precisions:
        tap, path = _LogitsTap(), llama_cpp_peer.gguf_file(folder, precision, cache)
        quantization = None if precision == "16-bit" else precision
        with LLM(folder, backend="cpu", threads=threads, quantization=quantization, extensions=[tap]) as llm:
            for ids in samples:
                llm.generate(
                    [ids], SamplingParams(temperature=0, repetition_penalty=1, max_tokens=1, prompt_logprobs=0)
                )
            ours = {"kl": divergence(tap.rows), "bytes": measure.weight_bytes(llm)}
        workload = measure.Workload(title="", prompt_tokens=_LENGTH, output_tokens=1)
        # Without flash attention it keeps float32 sums, which is its more exact setting.
        with closing(llama_cpp_peer.LlamaCpp(path, workload, threads, flash_attention=False, unified=False)) as peer:
            theirs = {
                "kl": divergence([peer.logits(ids)[:-1] for ids in samples]),
                "bytes": llama_cpp_peer.weight_bytes(path),
            }
        quality[precision] = {"Tokenplane": ours, "llama.cpp": theirs}
    return quality
