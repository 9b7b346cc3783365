"""Settings for beam search, and transformers' search as its oracle."""

import torch

from tokenplane_engine import SamplingParams

STOPS = list(range(0, 256, 11))  # So many that beams end at every length.


def beams(width, max_tokens=10, **more):
    return SamplingParams(beam_width=width, max_tokens=max_tokens, ignore_eos=True, **more)


def transformers_beams(model, prompt, width, max_tokens, stops, **more):
    found = model.generate(
        torch.tensor([prompt]), num_beams=width, num_return_sequences=width, max_new_tokens=max_tokens, do_sample=False,
        eos_token_id=stops, pad_token_id=stops[0], return_dict_in_generate=True, output_scores=True, **more,
    )  # fmt: skip
    tokens = [row[len(prompt) :].tolist() for row in found.sequences]
    ends = [next((at + 1 for at, token in enumerate(row) if token in stops), None) for row in tokens]
    return [row[:end] for row, end in zip(tokens, ends, strict=True)], found.sequences_scores.tolist()
