"""Tiny random models made by transformers, which is also their oracle."""

import json
import re

import numpy as np
import tokenizers
import torch
import transformers

from tokenplane_engine import SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if add_generation_prompt %}{{ name | default('bot') }}:{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 2, "max_position_embeddings": 700, "bos_token_id": BOS, "eos_token_id": EOS,
}  # fmt: skip
HYBRIDS = {
    "qwen3_5_text": {
        "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
    "nemotron_h": {
        "num_hidden_layers": 5, "hybrid_override_pattern": "M-*M-", "head_dim": 32, "mamba_num_heads": 4,
        "mamba_head_dim": 24, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16,
    },
}  # fmt: skip

torch.set_num_threads(1)  # Its threads spin, which slows every test on a busy machine.


def byte_tokenizer():
    """One token a byte, then BOS, which it adds, and EOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def save_model(folder, family="llama", *, dtype=torch.float32, shard="1GB", **config):
    config = transformers.AutoConfig.for_model(family, **SIZES | HYBRIDS.get(family, {}) | config)
    return save_random(transformers.AutoModelForCausalLM.from_config(config), folder, dtype, shard)


def save_random(model, folder, dtype=torch.float32, shard="1GB"):
    """Weights are large, and norms and biases far from neutral, so that any wrong kernel moves the logits."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            is_gain = "norm" in name or re.search(r"ln_\w\.weight|scale$", name)
            tensor.normal_(1.0 if is_gain else 0.0, 0.3 if tensor.ndim == 1 else 1.5 * tensor.shape[1] ** -0.5)
            if name.endswith("dt_bias"):
                tensor -= 3  # So that a state remembers dozens of tokens.
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, *removed, **changes):
    content = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in removed} | changes))


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def oracle_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double()


def oracle_logprobs(model, ids):
    return oracle_logits(model, ids).log_softmax(-1).numpy()


def engine_logprobs(llm, ids, **more):
    """[positions, vocabulary], as `oracle_logprobs`."""
    (result,) = llm.generate([ids], greedy(1, logprobs=VOCAB, prompt_logprobs=VOCAB), **more)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return np.array([[row[token] for token in range(VOCAB)] for row in rows])


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(BOS, size=count).tolist()


def greedy(max_tokens, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | more)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]
