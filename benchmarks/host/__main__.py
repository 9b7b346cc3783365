"""Measures the host's time for a step, with the cuda backend over a driver that runs no kernel. It needs no GPU."""

import argparse

from benchmarks.goal import goal_list
from benchmarks.host.comparison import STEPS, measure_host, profile_host
from benchmarks.host.report import host_goals, host_tables
from benchmarks.host.rows import ROWS
from benchmarks.release import RELEASE

_MOST_STEPS = 1000  # The KV cache has room for no more.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=STEPS, help="how many are measured in each round")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--against", metavar="REV", default=RELEASE, help="the commit to compare with")
    mode.add_argument("--no-baseline", action="store_true", help="measure this checkout alone")
    parser.add_argument("--profile", action="store_true", help="print cProfile's report on the engine's thread instead")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 1 <= arguments.steps <= _MOST_STEPS:
        parser.error(f"--rounds must be 1 or more, and --steps from 1 to {_MOST_STEPS}")
    if arguments.profile:
        print(*profile_host(arguments.rows, arguments.steps), sep="\n")
        return
    against = None if arguments.no_baseline else arguments.against
    results = measure_host(arguments.rounds, rows=arguments.rows, against=against, steps=arguments.steps)
    print(*host_tables(results), goal_list(host_goals(results)), sep="\n\n")


main()
