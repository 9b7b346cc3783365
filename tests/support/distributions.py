"""The exact distribution of a sampling rule, from transformers' logits processors."""

import torch
import transformers


def exact_distribution(logits, rule):
    warpers = [transformers.TemperatureLogitsWarper(rule.temperature)]
    warpers += [transformers.TopKLogitsWarper(rule.top_k)] if rule.top_k else []
    warpers += [transformers.TopPLogitsWarper(rule.top_p), transformers.MinPLogitsWarper(rule.min_p)]
    return (
        transformers.LogitsProcessorList(warpers)(None, torch.as_tensor(logits).double()[None]).softmax(-1)[0].numpy()
    )
