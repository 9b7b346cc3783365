"""The host benchmark runs. Nothing here depends on how long a step takes."""

from benchmarks.host.comparison import measure_host
from benchmarks.host.report import host_goals, host_tables


def test_the_host_benchmark_measures_steps_of_the_whole_batch():
    results = measure_host(1, rows=["greedy-64", "busy"], against=None, steps=2)

    (greedy,), (busy,) = (found["current"] for found in results["rows"].values())
    assert greedy["downloaded"] == 64 * 4  # One int32 for each sequence.
    assert busy["downloaded"] == 256 * 4
    assert 0 < busy["busy"] <= 1
    times, _, shares = host_tables(results)
    assert "Greedy, batch 64" in times
    assert "Greedy, batch 256" in shares
    assert [list(goal.cases) for goal in host_goals(results)] == [["Greedy, batch 256"]]
