"""`Sample` and `LogProbabilities` against transformers' logits processors. The rig checks the oracle too."""

import numpy as np
import pytest
import torch
import transformers

from tokenplane_conformance.harness.sampling import log_probabilities, sample

WIDTH, DRAWS = 50, 200
PROMPT, OUTPUT = [3, 7, 7, 20, 41], [7, 11, 11, 11, 30, 0]


def their_probabilities(x, *, bias=None, allowed=None, **settings):
    """transformers has no presence or frequency penalty. By OpenAI's formula, they are a bias for each token."""
    losses = {
        (token,): -(settings.get("presence", 0) + settings.get("frequency", 0) * OUTPUT.count(token))
        for token in set(OUTPUT)
    }
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition", 1.0)),
        transformers.SequenceBiasLogitsProcessor({token: float(loss) for token, loss in losses.items()}),
        transformers.SequenceBiasLogitsProcessor({(token,): value for token, value in (bias or {0: 0.0}).items()}),
        transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed or list(range(WIDTH)), num_beams=1),
        transformers.TemperatureLogitsWarper(settings.get("temperature", 1.0)),
        transformers.TopKLogitsWarper(settings.get("top_k", WIDTH)),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([PROMPT + OUTPUT]), torch.tensor(x)[None])
    return scores.softmax(-1)[0].numpy()


EVERYTHING = {
    "repetition": 1.7, "presence": 0.4, "frequency": -0.3, "bias": {7: 1.5, 12: -2.0}, "allowed": list(range(5, 45)),
    "temperature": 1.4, "top_k": 25, "top_p": 0.9, "min_p": 0.1,
}  # fmt: skip


@pytest.mark.parametrize(
    "settings", [*({name: value} for name, value in EVERYTHING.items()), EVERYTHING], ids=[*EVERYTHING, "everything"]
)
def test_evenly_spaced_draws_give_the_quantiles_of_their_distribution(rig, settings):
    x = rig.normal(WIDTH).astype(np.float32)
    probabilities = their_probabilities(x, **settings)
    ranked, draws = np.argsort(-probabilities), (np.arange(DRAWS) + 0.5) / DRAWS
    expected = ranked[np.searchsorted(np.cumsum(probabilities[ranked]), draws)]

    settings, columns = dict(settings), np.arange(WIDTH)
    bias, allowed = settings.pop("bias", {}), settings.pop("allowed", columns)
    rows = {
        "x": x,
        "counts": 2 * np.bincount(OUTPUT, minlength=WIDTH) + np.isin(columns, PROMPT),
        "biases": [bias.get(column, 0) for column in columns],
        "allowed": np.isin(columns, allowed),
    }
    kernel = sample(rig, draws=draws, **settings, **{name: np.tile(row, (DRAWS, 1)) for name, row in rows.items()})
    rig.run(kernel)
    assert rig.contents(kernel.out).tolist() == expected.tolist()


def test_log_probabilities(rig):
    kernel = log_probabilities(rig, rig.normal(3, WIDTH, scale=3), 4, tokens=[0, 49, 7])
    rig.run(kernel)
    expected = torch.tensor(rig.contents(kernel.x)).log_softmax(-1)
    columns = torch.cat([torch.tensor([[0], [49], [7]]), expected.topk(4).indices], dim=1)
    assert rig.contents(kernel.columns).tolist() == columns.tolist()
    assert rig.contents(kernel.out) == pytest.approx(expected.gather(1, columns).numpy(), abs=1e-5)
