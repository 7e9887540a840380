"""Measure the CPU that a turn costs Coterie and its peers, against one scripted model server."""

import argparse
import shlex
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.contenders import PEERS, Contender, coterie, peer
from benchmarks.processes import Worker, cpu_seconds, worker
from benchmarks.workloads import WORKLOADS, Workload

CONTENDERS = ("coterie", *PEERS)
SETTLE_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    cpu_ms: float
    per_second: float


def measure(contender: Contender, model: Worker, workload: Workload, turns: int) -> Sample:
    calls_before, cpu_before = model.ask()["calls"], cpu_seconds(contender.pids)
    try:
        seconds = contender.run(workload, turns)
        time.sleep(SETTLE_SECONDS)  # work put off until after the last answer is charged too
        cpu = cpu_seconds(contender.pids) - cpu_before
    finally:
        tally = model.ask()
        if tally["problems"]:
            raise RuntimeError(f"the model server refused a request: {tally['problems']}")
    calls, wanted = tally["calls"] - calls_before, turns * workload.model_calls
    if calls != wanted:
        raise RuntimeError(f"{turns} turns of {workload.prompt!r} made {calls} model calls, not {wanted}")
    return Sample(1000 * cpu / turns, turns / seconds)


def compare(contenders: dict[str, Contender], model: Worker, workload: Workload, rounds: int) -> dict[str, Sample]:
    turns = workload.turns
    for contender in contenders.values():
        # One turn alone comes first, because frameworks make their tables on first use.
        measure(contender, model, workload, 1)
        measure(contender, model, workload, min(turns, 100))
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    # Contenders alternate, so that a slow spell of the machine falls on all of them.
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            samples[name].append(sample := measure(contender, model, workload, turns))
            print(f"{workload.prompt!r}, round {number}, {name}: {_cell(sample)}", file=sys.stderr)
    return {
        name: Sample(median(sample.cpu_ms for sample in taken), median(sample.per_second for sample in taken))
        for name, taken in samples.items()
    }


def table(names: Collection[str], results: dict[str, dict[str, Sample]]) -> str:
    header = ["workload", *names, "fastest peer / Coterie, CPU"]
    rows = []
    for workload, row in results.items():
        peers = [row[name].cpu_ms for name in names if name in PEERS]
        ratio = f"{min(peers) / row['coterie'].cpu_ms:.2f}x" if peers and "coterie" in row else "-"
        rows.append([workload, *(_cell(row[name]) for name in names), ratio])
    return markdown(header, rows)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _cell(sample: Sample) -> str:
    return f"{sample.cpu_ms:.1f} ms, {sample.per_second:.0f}/s"


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(text.split(",")))

    return names


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def pids(text: str) -> list[int]:
    return [positive(pid) for pid in text.split(",")]


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive, default=3, help="rounds to take the median of (default: 3)")
    parser.add_argument("--up", type=shlex.split, default=[], metavar="'ARGS'", help="more arguments for `coterie up`")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.turns", description=__doc__)
    for flag, choices in (("--workloads", WORKLOADS), ("--contenders", CONTENDERS)):
        parser.add_argument(flag, type=some_of(choices), default=list(choices), help=f"some of {','.join(choices)}")
    parser.add_argument("--turns", type=positive, help="turns a round (default: each workload's own)")
    add_shared_options(parser)
    parser.add_argument("--wire", choices=("openai", "anthropic"), default="openai", help="Coterie's provider kind")
    parser.add_argument("--charge", type=pids, default=[], metavar="PID,PID", help="more process trees of Coterie's")
    return parser.parse_args()


def main() -> None:
    options = _options()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="bench-")))
        model = stack.enter_context(worker("the model server", sys.executable, "-m", "benchmarks.model"))
        contenders = {
            name: stack.enter_context(
                peer(name, model.greeting, scratch / name)
                if name in PEERS
                else coterie(model.greeting, scratch / name, options.wire, options.up, options.charge)
            )
            for name in options.contenders
        }
        results = {}
        for name in options.workloads:
            workload = replace(WORKLOADS[name], turns=options.turns or WORKLOADS[name].turns)
            results[name] = compare(contenders, model, workload, options.rounds)
    print(f"CPU a turn, and turns a second; the median of {options.rounds} round(s).\n")
    print(table(options.contenders, results))


if __name__ == "__main__":
    main()
