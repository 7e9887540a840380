"""Starting the benchmark's processes, talking to them, and counting their CPU time."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent


def environment(**extra: str) -> dict[str, str]:
    """This process's environment, without what could send a contender to a real provider or a proxy."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith(("_API_KEY", "_PROXY"))
        and not name.startswith(("OPENAI_", "ANTHROPIC_", "COTERIE_"))
    }
    return {**kept, **extra}


class Worker:
    """A child that prints one line of JSON when it is ready, and one for each that it is sent."""

    def __init__(self, name: str, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self.name, self.pid, self._input, self._output = name, process.pid, process.stdin, process.stdout
        self.greeting = self._read()

    def ask(self, *question: object) -> Any:
        print(json.dumps(question), file=self._input, flush=True)
        return self._read()

    def _read(self) -> Any:
        if not (line := self._output.readline()):
            raise RuntimeError(f"{self.name} stopped; its error is above")
        return json.loads(line)


@contextmanager
def worker(name: str, *command: str | Path) -> Iterator[Worker]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=environment()) as process:
        try:
            yield Worker(name, process)
        finally:
            process.terminate()


def cpu_seconds(roots: Iterable[int]) -> float:
    """User and system time of these processes and all their descendants, including those that have ended."""
    parents = [psutil.Process(pid) for pid in roots]
    total = 0.0
    for process in {*parents, *(child for parent in parents for child in parent.children(recursive=True))}:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
