"""A child process that can be killed, frozen and restarted, and that never outlives its owner."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_KEEPER = Path(__file__).with_name("keeper.py")


class Process:
    """`env` adds to this process's environment. `ready` says whether the command serves yet; OSError means no.

    Every method blocks, and any thread may call it.
    """

    stop_signal = signal.SIGTERM

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str = "",
        ready: Callable[[], bool] = lambda: True,
    ) -> None:
        self.command = command
        self.log = log
        self.env = env or {}
        self.cwd = cwd
        self.user = user
        self.pid = 0
        self._ready = ready
        self._keeper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop(grace=0)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def launch(self) -> None:
        """Starts the command, unless it is running, without waiting for it to serve."""
        if self.running:
            return
        self.kill()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", _KEEPER, self.user, *self.command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **self.env},
                cwd=self.cwd,
                start_new_session=True,
            )
        assert self._keeper.stdout
        with self._keeper.stdout as output:
            self.pid = int(output.readline() or 0)
        if not self.pid:
            raise self.failure("could not be started")

    def wait_until_ready(self, timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(OSError):
                if self._ready():
                    return
            if not self.running:
                raise self.failure("exited")
            time.sleep(0.02)
        raise self.failure(f"was not ready within {timeout} s")

    def wait(self, timeout: float | None = None) -> int:
        """The command's exit status, or 128 plus the signal that ended it."""
        assert self._keeper, "the command was never started"
        return self._keeper.wait(timeout)

    def stop(self, grace: float = 10) -> None:
        """Asks the command to end, and kills whatever is left after `grace` seconds."""
        if self.running:
            self.thaw()
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.kill(self.pid, self.stop_signal)
                self.wait(grace)
        self.kill()

    def kill(self) -> None:
        """SIGKILL for the command and all that it started. Returns once they are gone."""
        if self._keeper and self._keeper.stdin:
            self._signal_all(signal.SIGKILL)
            self._keeper.stdin.close()
            self._keeper.wait()

    def restart(self) -> None:
        """Kills the command, if it is running, and starts it again."""
        self.kill()
        self.start()

    def freeze(self) -> None:
        # The second round catches a child that was forked during the first.
        for _ in range(2):
            self._signal_all(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_all(signal.SIGCONT)

    def pids(self) -> list[int]:
        """The command and all that it started."""
        with suppress(psutil.NoSuchProcess):
            if self._keeper and self.running:
                return [child.pid for child in psutil.Process(self._keeper.pid).children(recursive=True)]
        return []

    def failure(self, what: str) -> RuntimeError:
        tail = self.log.read_text(errors="replace")[-3000:]
        return RuntimeError(f"{self.command[0]} {what}. {self.log} ends with:\n{tail}")

    def _signal_all(self, number: signal.Signals) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
