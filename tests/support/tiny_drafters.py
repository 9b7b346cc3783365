"""A toy language, a model that has learnt it, and plain PyTorch statements of the three trained drafters."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.support.tiny_models import VOCAB, oracle, save_model

WORDS, WIDTH, LAYERS = 12, 64, 7
FIRST = 65  # The words are the tokens from this one on.
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def sentences(count, length, seed=0):
    """Each word is most often followed by the next, and else by the fifth or the eighth after it."""
    steps = np.random.default_rng(seed).choice([1, 5, 8], (count, length), p=[0.7, 0.2, 0.1])
    steps[:, 0] = np.arange(count) + seed
    return torch.tensor(steps.cumsum(axis=1) % WORDS + FIRST)


def fit(module, loss, steps, rate):
    optimizer = torch.optim.Adam(module.parameters(), rate, foreach=True)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
    return module.eval()


def save_speaker(folder, layers, steps):
    model = oracle(save_model(folder, num_hidden_layers=layers, **SHAPE))
    fit(model, lambda step: model(ids := sentences(4, 24, step), labels=ids).loss, steps, 4e-3).save_pretrained(folder)
    return folder


def hidden_states(model, ids):
    """Each layer's input, then the last layer's output, and then the final hidden state."""
    last_output = []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, inputs: last_output.extend(inputs)):
        *inputs, final = model(ids, output_hidden_states=True).hidden_states
    return *inputs, *last_output, final


def miss(logits, ids):
    return functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def save(module, folder, config, names=lambda name: name):
    tensors = {names(name): tensor.contiguous() for name, tensor in module.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + functional.silu(self.linear(x))


def head(width, blocks, vocabulary=VOCAB):
    return nn.Sequential(*(Residual(width) for _ in range(blocks)), nn.Linear(width, vocabulary, bias=False))


class Medusa(nn.ModuleList):
    def __init__(self):
        super().__init__(head(WIDTH, 2) for _ in range(3))
        self.config = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # Understated, as published ones are.

    def loss(self, ids, states):
        return sum(miss(own(states[-1][:, : -h - 2]), ids[:, h + 2 :]) for h, own in enumerate(self))

    def guess(self, ids, states, tree):
        ranked = [own(states[-1][0, -2]).argsort(descending=True).tolist() for own in self]
        return [[ranked[depth][rank] for depth, rank in enumerate(ranks)] for ranks in tree]


class ReDrafter(nn.Module):
    def __init__(self, embedding, exit_dim=96, rnn=True):
        super().__init__()
        self.embed = lambda ids: embedding(ids).detach()
        self.config = {
            "model_type": "recurrent_drafting_drafter",
            "exit_dim": exit_dim,
            "num_draft_layers": 2,
            "rnn": rnn,
        }
        self.input_proj = nn.Identity() if exit_dim == 2 * WIDTH else nn.Linear(2 * WIDTH, exit_dim)
        self.lm_head = head(exit_dim, 2)
        if rnn:
            self.rnn_u, self.rnn_w = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden, tokens):
        """The logits after `tokens`, a list of them."""
        state = torch.zeros_like(hidden)
        for e in map(self.embed, tokens):
            state = functional.silu(self.rnn_w(e) + self.rnn_u(state)) if self.config["rnn"] else e + state
        return self.lm_head(self.input_proj(torch.cat([hidden, state], -1)))

    def loss(self, ids, states):
        shifted = [ids[:, 1 + ahead : ids.shape[1] - 3 + ahead] for ahead in range(4)]
        return sum(miss(self(states[-1][:, :-4], shifted[:depth]), shifted[depth]) for depth in (1, 2, 3))

    def guess(self, ids, states, beams, depth):
        live = [(0.0, [])]
        for _ in range(depth):
            rows = [self(states[-1][0, -2], torch.tensor([ids[0, -1], *path])).log_softmax(-1) for _, path in live]
            longer = [
                (t + gain, [*p, token])
                for (t, p), row in zip(live, rows, strict=True)
                for token, gain in enumerate(row.tolist())
            ]
            live = sorted(longer, reverse=True)[:beams]
        return [path for _, path in live]


class Eagle3(nn.Module):
    """Its vocabulary is every other token and the words. With a `width` of its own it has its own embedding.

    It reads the inputs of the layers in `taps`. `options` are further keys of its configuration.
    """

    def __init__(self, embedding, width=WIDTH, taps=(2, LAYERS // 2, LAYERS - 3), qk_norm=False, **options):
        super().__init__()
        self.taps, self.options = taps, options
        ids = torch.tensor(sorted({*range(0, VOCAB, 2), *range(FIRST, FIRST + WORDS)}))
        self.register_buffer("d2t", ids - torch.arange(len(ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCAB), ids))
        self.ids, self.embed = ids, lambda tokens: embedding(tokens).detach()
        self.config = SHAPE | {
            "hidden_size": width,
            "vocab_size": VOCAB,
            "draft_vocab_size": len(ids),
            "num_hidden_layers": 1,
            "head_dim": width // 2,
        }
        config = transformers.LlamaConfig(**self.config, attn_implementation="eager")
        self.config |= options
        if width != WIDTH:
            self.embed_tokens = nn.Embedding(VOCAB, width)
            self.embed, self.config["target_hidden_size"] = self.embed_tokens.forward, WIDTH
        self.fc, self.lm_head = nn.Linear(len(taps) * WIDTH, width, bias=False), nn.Linear(width, len(ids), bias=False)
        self.input_norm = llama.LlamaRMSNorm(len(taps) * WIDTH) if options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            llama.LlamaRMSNorm(WIDTH) if options.get("fc_norm") else nn.Identity() for _ in taps
        )
        self.norm, self.rotary = llama.LlamaRMSNorm(width), llama.LlamaRotaryEmbedding(config)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        if qk_norm:
            own = transformers.Qwen3Config(
                **SHAPE, head_dim=width // 2, num_hidden_layers=1, attn_implementation="eager"
            )
            layer.self_attn = qwen3.Qwen3Attention(own, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn, name, nn.Linear(2 * width, getattr(layer.self_attn, name).out_features, bias=False)
            )

    def forward(self, features, tokens):
        layer, length = self.midlayer, tokens.shape[1]
        joined = torch.cat([layer.input_layernorm(self.embed(tokens)), layer.hidden_norm(features)], -1)
        causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
        if window := self.options.get("sliding_window"):
            causal = causal + torch.full((length, length), -torch.inf).tril(-window)
        residual = layer.hidden_norm(features) if self.options.get("norm_before_residual") else features
        hidden = residual + layer.self_attn(joined, self.rotary(features, torch.arange(length)[None]), causal)[0]
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = self.lm_head(self.norm(hidden)) * self.options.get("logit_scale", 1)
        return self.norm(hidden) if self.options.get("norm_output") else hidden, logits

    def features(self, states):
        tapped = [states[tap] for tap in self.taps]
        return self.fc(self.input_norm(torch.cat([norm(x) for norm, x in zip(self.fc_norm, tapped, strict=True)], -1)))

    def loss(self, ids, states):
        own = torch.searchsorted(self.ids, ids)
        hidden, first = self(self.features(states)[:, :-2], ids[:, 1:-1])
        return miss(first, own[:, 2:]) + miss(self(hidden[:, :-1], ids[:, 2:-1])[1], own[:, 3:])

    def guess(self, ids, states, branches, depth, nodes):
        """Each node is computed from scratch, as the end of a chain."""
        level, guesses = [(0.0, [], self.features(states)[:, :-1])], []
        for _ in range(depth):
            children = []
            for total, path, features in sorted(level, key=lambda node: -node[0])[:branches]:
                hidden, logits = self(features, torch.tensor([[*ids[0, 1:].tolist(), *path]]))
                gains, best = logits[0, -1].log_softmax(-1).topk(branches)
                longer = torch.cat([features, hidden[:, -1:]], 1)
                children += [
                    (total + g, [*path, t], longer)
                    for g, t in zip(gains.tolist(), self.ids[best].tolist(), strict=True)
                ]
            guesses += (level := children)
        return [path for _, path, _ in sorted(guesses, key=lambda node: -node[0])[:nodes]]


def train(drafter, model):
    ids = sentences(256, 16)
    states = hidden_states(model, ids)

    def loss(step):
        rows = slice(step % 32 * 8, step % 32 * 8 + 8)
        return drafter.loss(ids[rows], [state[rows] for state in states])

    return fit(drafter, loss, 64, 6e-3)
