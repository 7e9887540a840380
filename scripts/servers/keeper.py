"""Runs a command, and kills all that it started once it exits or the keeper's standard input closes.

The kernel closes that pipe however its owner dies. A parent-death signal alone would not do: it misses
grandchildren, and fires when the thread that started the child ends.

Usage: keeper.py USER COMMAND... (an empty USER keeps the current one). Prints the command's pid.
"""

import ctypes
import os
import pwd
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_SET_PARENT_DEATH_SIGNAL = 1
_ADOPT_ORPHANS = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _kill_descendants() -> bool:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(descendants)


def _await_owner() -> None:
    os.read(sys.stdin.fileno(), 1)
    _kill_descendants()


def main(user: str, *command: str) -> int:
    _prctl(_ADOPT_ORPHANS, 1)
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        user=user or None,
        group=pwd.getpwnam(user).pw_gid if user else None,
        extra_groups=[] if user else None,
        # Its own group, so that a command that signals its whole group spares the keeper.
        process_group=0,
        preexec_fn=lambda: _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
    )
    try:
        print(child.pid, flush=True)
        threading.Thread(target=_await_owner, daemon=True).start()
        pid = status = 0
        while pid != child.pid:
            pid, status = os.wait()
    finally:
        while _kill_descendants():
            os.wait()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
