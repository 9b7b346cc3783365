"""`make bench`: runs the benchmarks, adds their results to bench.json, and writes the report of all that it holds."""

import argparse
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.models import HEADLINE, MODELS
from benchmarks.parts import DEFAULT_PARTS, PARTS, Options, Run
from benchmarks.release import RELEASE
from benchmarks.results import Results
from benchmarks.speed import chart, llama_bench, peer_engines
from benchmarks.speed.work import SHORT_WORK, WEIGHTS
from tokenplane import host_threads

_PEERS = {peer.name: peer for peer in (peer_engines.LlamaCpp, peer_engines.CTranslate2)}


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    options = _options(parser, arguments)
    results = Results(arguments.out / "bench.json")
    failures = []
    if not arguments.report:
        failures = Run(options, results).measure(PARTS if "all" in arguments.parts else arguments.parts)
    if not results.processors:
        sys.exit(f"{arguments.out / 'bench.json'} holds no results")
    tables, targets = report.markdown(results.processors), report.targets(results.processors)
    (arguments.out / "bench.md").write_text(tables)
    (arguments.out / "targets.md").write_text(targets)
    speeds = {processor: parts.get("speed", {}) for processor, parts in results.processors.items()}
    chart.draw(speeds, arguments.out / "bench.png")
    print(tables, targets, sep="\n", end="")
    if failures:
        sys.exit("\n".join(failures))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    add = parser.add_argument
    add(
        "--parts", nargs="+", default=DEFAULT_PARTS, choices=[*PARTS, "all"], help=f"default: {' '.join(DEFAULT_PARTS)}"
    )
    add("--sizes", nargs="+", choices=MODELS, help=f"each part has its own default; speed's is {' '.join(HEADLINE)}")
    add("--weights", nargs="+", default=WEIGHTS, choices=WEIGHTS)
    add("--work", nargs="+", default=SHORT_WORK, choices=SHORT_WORK, help="for the part speed")
    add("--peers", nargs="*", default=list(_PEERS), choices=_PEERS, help="the installed peers that speed and long run")
    add(
        "--llama-bench",
        action="append",
        default=[],
        metavar="PEER",
        help=f'a further peer, as "{llama_bench.FORM}". The last are for the llama-batched-bench beside it',
    )
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--against", metavar="REV", default=RELEASE, help="the commit to compare with")
    baseline.add_argument("--no-baseline", action="store_true", help="compare with no commit")
    add("--rounds", type=int, default=3)
    add("--resume", action="store_true", help="keep the saved rounds of speed and long, and run only the missing ones")
    add("--report", action="store_true", help="measure nothing, and write the report from the saved results")
    add("--threads", type=int, default=host_threads())
    add("--out", type=Path, default=Path("reports"))
    return parser


def _options(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Options:
    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be 1 or more")
    peers = [_PEERS[name](arguments.threads) for name in arguments.peers]
    for text in arguments.llama_bench:
        try:
            peers.append(llama_bench.LlamaBench.parse(text, arguments.threads, peer_engines.gguf_file))
        except ValueError as error:
            parser.error(f"--llama-bench: {error}")
    names = ["Tokenplane", *(peer.name for peer in peers)]
    if len(set(names)) < len(names):
        parser.error(f"each engine needs a name of its own, but these are {', '.join(names)}")
    return Options(
        sizes=arguments.sizes,
        weights=[weights for weights in WEIGHTS if weights in arguments.weights],
        work=[work for work in SHORT_WORK if work in arguments.work],
        peers=peers,
        against=None if arguments.no_baseline else arguments.against,
        rounds=arguments.rounds,
        resume=arguments.resume,
        threads=arguments.threads,
    )


main()
