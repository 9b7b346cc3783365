"""The embeddings benchmark's batching, its check that the engines agree, and its report."""

import numpy as np
import pytest

from benchmarks.embeddings.comparison import difference
from benchmarks.embeddings.report import embedding_goals, embedding_tables
from benchmarks.embeddings.work import embed_in_batches, sorted_batches


def test_a_peers_batches_hold_texts_of_like_length_within_the_padded_size():
    assert list(sorted_batches([10, 200, 30, 50, 9, 45], 100)) == [[1], [3, 5], [2, 0, 4]]


def test_replicas_give_unit_vectors_in_the_order_of_the_texts():
    def replica(texts):
        return np.array([[len(text), 12.0] for text in texts])

    vectors = embed_in_batches([[0] * 5, [0] * 16, [0] * 9], 20, [replica, replica])
    np.testing.assert_allclose(vectors, [[5 / 13, 12 / 13], [0.8, 0.6], [0.6, 0.8]])


@pytest.mark.parametrize("wrong", [[0.8, 0.6], [np.nan, 0]])
def test_a_peer_that_disagrees_on_one_text_ends_the_benchmark(wrong):
    ours = np.array([[1, 0], [0.6, 0.8]])
    assert difference("peer", ours + 1e-5, ours) == pytest.approx(1e-5)
    with pytest.raises(RuntimeError, match="peer disagrees on text 1"):
        difference("peer", np.array([[1, 0], wrong]), ours)


def test_the_target_is_missed_if_one_peer_is_close():
    rates = {"Tokenplane": [120, 90, 130], "slow": [60], "fast": [110]}
    engines = {name: {"rates": own, "settings": {"replicas": 2}, "difference": 2e-7} for name, own in rates.items()}
    found = {"lengths": [6, 250], "engines": engines}
    _, table = embedding_tables(found)
    assert table.splitlines()[-1] == "| fast | `replicas=2` | 110 | **1.09** | 2e-07 |"
    [goal] = embedding_goals(found)
    assert goal.missed == ["fast"]
