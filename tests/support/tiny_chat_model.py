"""A tiny random Llama with Qwen3's way of reasoning and calling tools, made with NumPy alone."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

BOS, EOS = 256, 257
SPECIAL = ["<s>", "</s>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
VOCAB = 272
"""More than the tokenizer has, as in real models."""
HIDDEN, INNER, LAYERS, CONTEXT = 64, 96, 2, 1024
TEMPLATE = """{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}
{% endif %}
{% for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{{ "\\n" }}{% endfor %}
{{ name | default("assistant") }}:
{%- if enable_thinking is defined %}<think>{{ "" if enable_thinking else "</think>" }}{% endif %}"""


def make_tokenizer(special=SPECIAL, added=ADDED):
    """One token a byte, then the special tokens and the added ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def make_sentencepiece_tokenizer():
    """A token for each byte, and a few with a leading space, as in Mistral's and Llama 2's."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "▁", "▁a", "a", '"']
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: id for id, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    steps = tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(left=1)]
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def save_model(folder, template=TEMPLATE, tokenizer=None):
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    for layer in range(LAYERS):
        own = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
        own |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
        own |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": np.float32(random.normal(1 if "norm" in name else 0, 1.5 * shape[-1] ** -0.5, shape))
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INNER,
        "num_hidden_layers": LAYERS, "num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-6,
        "max_position_embeddings": CONTEXT, "rope_theta": 10000.0, "bos_token_id": BOS, "eos_token_id": EOS,
        "tie_word_embeddings": False, "hidden_act": "silu",
    }  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (tokenizer or make_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_adapter(folder, seed=1, rank=4):
    random = np.random.default_rng(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": np.float32(
            random.normal(0, 0.3, shape)
        )
        for layer in range(LAYERS)
        for side, shape in (("A", (rank, HIDDEN)), ("B", (HIDDEN, rank)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
