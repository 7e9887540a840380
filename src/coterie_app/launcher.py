"""Starts and kills hosts, through a Ray driver in a process of its own."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from coterie.errors import CoterieError, unavailable
from coterie.internal.v1.hosts_pb2 import Host
from coterie_app.ray_environment import make_ray_folder, ray_environment
from coterie_app.settings import LOOPBACK, Settings

_START_SECONDS = 30
_CHECK_SECONDS = 5
_KILL_SECONDS = 1


class _DriverProcess:
    def __init__(self, settings: Settings) -> None:
        self._folder = make_ray_folder()
        own = not settings.ray
        loopback_only = own or settings.ray.rpartition(":")[0] in (LOOPBACK, "localhost")
        # The hosts of `up` end with it. Those of a cluster outlive the replica that started them.
        lifetime = "attached" if settings.data else "detached"
        self.process = subprocess.Popen(
            [
                *(sys.executable, "-P", "-c", "from coterie_app.ray_driver import main; main()"),
                *(settings.ray, lifetime, str(self._folder)),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
            env=ray_environment(self._folder, loopback_only=loopback_only, own_cluster=own),
            # Ctrl-C must reach only Coterie, which drains the hosts first.
            start_new_session=True,
        )
        self.has_answered = False
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._reader: asyncio.Task[None] | None = None

    async def _read(self) -> None:
        lines = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), self.process.stdout)
        try:
            async for line in lines:
                answer = json.loads(line)
                if (waiter := self._waiting.get(answer["id"])) and not waiter.done():
                    waiter.set_result(answer)
        finally:
            pipe.close()

    async def ask(self, do: str, patience: float, **arguments: object) -> dict[str, Any]:
        assert self.process.stdin is not None
        self._reader = self._reader or asyncio.create_task(self._read())
        number = next(self._ids)
        answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._waiting[number] = answer
        try:
            with suppress(OSError, ValueError):
                self.process.stdin.write(json.dumps({"id": number, "do": do, "arguments": arguments}).encode() + b"\n")
                self.process.stdin.flush()
            ends: list[asyncio.Future[Any]] = [answer, self._reader]
            await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[number]
        if not answer.done():
            raise unavailable("Ray did not answer")
        if error := answer.result().get("error"):
            raise unavailable(f"Ray failed: {error}")
        self.has_answered = True
        return answer.result()

    def stop(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(3)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


class RayLauncher:
    def __init__(self, settings: Settings) -> None:
        """Ray starts at once, while the rest of the process is still loading."""
        self._settings = settings
        self._driver = _DriverProcess(settings)

    async def _replace(self, driver: _DriverProcess) -> None:
        if driver is self._driver:
            self._driver = _DriverProcess(self._settings)
            await asyncio.to_thread(driver.stop)

    async def start(self, host_id: str, isolated: bool, avoid: list[str]) -> Host:
        driver = self._driver
        try:
            await driver.ask("check", _CHECK_SECONDS if driver.has_answered and self._settings.ray else _START_SECONDS)
        except CoterieError:
            await self._replace(driver)
        settings = msgspec.json.encode(self._settings).decode()
        answer = await self._driver.ask(
            "start",
            _START_SECONDS + 5,
            host_id=host_id,
            isolated=isolated,
            avoid=avoid,
            settings=settings,
            timeout=_START_SECONDS,
        )
        return Host(id=host_id, address=answer["address"], pid=answer["pid"], node=answer["node"], isolated=isolated)

    async def kill(self, host: Host) -> None:
        with suppress(CoterieError):
            await self._driver.ask("kill", _KILL_SECONDS, host_id=host.id, pid=host.pid)

    def close(self) -> None:
        self._driver.stop()
