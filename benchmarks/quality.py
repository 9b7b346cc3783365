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

LENGTH = 512
_PASSAGE = Path(__file__).parents[1] / "tests/data/passage.txt"


class _LogitsTap:
    """An extension that keeps each row of logits that the engine reads."""

    contract_version = 1  # Beside such an extension, the engine scores on the host, and so reads the logits.

    def __init__(self) -> None:
        self.rows: list[Array] = []

    @hookimpl(wrapper=True)
    def read(self, buffer: Buffer):
        data = yield
        if buffer.spec.name == "logits":
            self.rows.append(data.copy())
        return data


class Reference:
    """The unquantised model's predictions. Its methods give the divergence from them, in nats."""

    def __init__(self, folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        # One text of plain prose, and three from the language reference that comes with Python.
        texts = [_PASSAGE.read_text(), *(topics[name] for name in ("exceptions", "execmodel", "import"))]
        self._samples = [tokenizer(text).input_ids[:LENGTH] for text in texts]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            logits = [model(torch.tensor([ids])).logits[0, :-1] for ids in self._samples]
        self._truth = torch.cat(logits).log_softmax(-1)

    def measure_tokenplane(
        self, model: Path, threads: int, quantization: str | None = None, kv_cache_dtype: str | None = None
    ) -> dict[str, float]:
        tap = _LogitsTap()
        params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=1, prompt_logprobs=0)
        precision = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
        with LLM(model, backend="cpu", threads=threads, extensions=[tap], **precision) as llm:
            for ids in self._samples:
                llm.generate([ids], params)
            return {"kl": self._divergence(tap.rows), "bytes": measure.weight_bytes(llm)}

    def measure_llama_cpp(self, file: Path, threads: int) -> dict[str, float]:
        workload = measure.Workload(title="", prompt_tokens=LENGTH, output_tokens=1)
        # Without flash attention it keeps float32 sums, which is its more exact setting.
        with closing(llama_cpp_peer.LlamaCpp(file, workload, threads, flash_attention=False, unified=False)) as peer:
            logits = [peer.logits(ids)[:-1] for ids in self._samples]
        return {"kl": self._divergence(logits), "bytes": llama_cpp_peer.weight_bytes(file)}

    def _divergence(self, logits: list[Array]) -> float:
        found = torch.from_numpy(np.concatenate(logits)).log_softmax(-1)
        return float((self._truth.exp() * (self._truth - found)).sum(dtype=torch.float64) / len(found))


def measure_quality(
    folder: Path, cache: Path, precisions: list[str], threads: int
) -> dict[str, dict[str, dict[str, float]]]:
    """For each precision and engine, the divergence in nats and the bytes of the weights."""
    reference = Reference(folder)
    return {
        precision: {
            "Tokenplane": reference.measure_tokenplane(folder, threads, None if precision == "16-bit" else precision),
            "llama.cpp": reference.measure_llama_cpp(llama_cpp_peer.gguf_file(folder, precision, cache), threads),
        }
        for precision in precisions
    }
