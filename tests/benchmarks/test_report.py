"""The tables and the list of targets, from made-up results."""

from benchmarks.goal import goal_list
from benchmarks.models import Model
from benchmarks.release import Release
from benchmarks.speed.own_engines import Earlier
from benchmarks.speed.report import speed_tables
from benchmarks.targets import goals


def cell(rates, share, limit=30e9, earlier=None, **peers):
    samples = [{"rate": rate, "share": share, "limit": limit} for rate in rates]
    found = {"Tokenplane": {"kind": "ours", "samples": samples}}
    found |= {name: {"kind": "peer", "samples": [{"rate": rate}]} for name, rate in peers.items()}
    if earlier:
        found["27a08e7"] = {"kind": "earlier", "samples": [{"rate": earlier}]}
    return found


SPEED = {
    "135M": {"int8": {"long": cell([90], 0.85), "decode": {}}},
    "1.7B": {
        "int4": {
            "prefill": cell([110], 1.9, limit=180e9, earlier=55, one=100, two=40),
            "decode": cell([33, 29, 30], 0.96, earlier=30, one=16, two=27),
            "batch": cell([90], 1.6, limit=180e9, earlier=60, one=45),
        }
    },
}


def targets(processor):
    return goal_list(goals(processor, {"speed": SPEED})).splitlines()


def test_a_processor_has_one_table_with_the_headline_first():
    limits, table = speed_tables(SPEED)
    assert "30.0 (30.0-30.0) GB/s" in limits
    assert "180 (180-180) GFLOP/s in float32" in limits
    head, _, *rows = table.splitlines()
    assert head.endswith("| Tokenplane | Of the limit | one | two | Over the fastest peer | Over 27a08e7 |")
    assert rows == [
        "| SmolLM2-1.7B | int4 | Decode | 30.0 (29.0-33.0) | 96% | 16.0 | 27.0 | **1.11** | 1.00 |",
        "|  |  | Prefill of 512 | 110 | 190% | 100 | 40.0 | **1.10** | 2.00 |",
        "|  |  | 8 requests | 90.0 | 160% | 45.0 |  | **2.00** | 1.50 |",
        "| SmolLM2-135M | int8 | Decode after 7,040 | 90.0 | 85% |  |  |  |  |",
    ]


def test_a_target_is_met_missed_or_not_measured():
    gain, prefill, decode, long, _ = targets("A processor, avx2")
    assert gain.startswith("- **Missed**")
    assert gain.endswith("1.60 or more: int4 prefill 2.00; int4 batch 1.50")
    assert prefill.startswith("- Not measured")
    assert decode.startswith("- Met")
    assert long.startswith("- Met")


def test_with_avx512_only_a_true_limit_excuses_a_small_lead():
    wide = {"decode": cell([10], 0.99, one=9), "prefill": cell([50], 0.96, one=49)}
    parts = {"speed": {"1.7B": SPEED["1.7B"] | {"16-bit": wide}}}
    (goal,) = (goal for goal in goals("A processor, avx512_vnni", parts) if "AVX-512" in goal.title)
    assert goal.missed == ["1.7B 16-bit decode", "1.7B int4 prefill"]


def test_only_the_first_release_runs_int4_beside_a_gguf_file_and_the_table_says_so(tmp_path):
    model = Model("1.7B", tmp_path, tmp_path)
    for commit, weights in [("27a08e7", "int4"), ("1234567", "Q4_K_M")]:
        assert Earlier(1, None, Release(commit, tmp_path)).weights_for(model, "Q4_K_M") == weights
    *_, note = speed_tables({"1.7B": {"Q4_K_M": {"decode": cell([30], 0.9, earlier=29)}}})
    assert "over its int4" in note


def test_a_start_is_set_against_the_peer_and_the_release():
    seconds = {"engine": 0.9, "peer": 0.5, "checkpoint": 1, "earlier": 4}
    found = {"earlier": "27a08e7", "starts": {"int4": {kind: {"seconds": [time]} for kind, time in seconds.items()}}}
    *_, engine, checkpoint = goals("A processor", {"start": {"1.7B": found}})
    assert (engine.cases, engine.missed) == ({"int4": "1.80"}, ["int4"])
    assert (checkpoint.cases, checkpoint.missed) == ({"int4": "0.25"}, [])
