"""Every call into Ray. It runs as a process of its own, which `launcher.py` starts.

Ray's driver takes over signals, and exits when it loses its head. Apart, it can do both without harm to a service.
It reads one JSON request a line, and answers likewise. When its input closes, it ends, with all that it started.
"""

import io
import json
import logging
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

_NAMESPACE = "coterie"
_OBJECT_STORE_BYTES = 80 * 1024 * 1024  # The least that Ray accepts. Nothing is put there.


class HostActor:
    """A thin shell: Ray places the process, and gRPC carries its work."""

    def serve(self, settings: str, host_id: str, isolated: bool) -> dict[str, Any]:
        import ray

        from coterie_app.host_process import HostProcess

        node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        process = HostProcess(settings, host_id, isolated, node)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return {"address": process.start(), "pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}


class _Log(io.TextIOBase):
    """Passes on what hosts log, without Ray's long guess at why one exited. The supervisor says what matters."""

    def write(self, text: str) -> int:
        if text.strip() and "A worker died or was killed" not in text:
            os.write(2, text.rstrip("\n").encode(errors="replace") + b"\n")
        return len(text)

    def fileno(self) -> int:
        return 2


class Driver:
    def __init__(self, address: str, detached: bool, folder: Path) -> None:
        self._address = address
        self._detached = detached
        self._folder = folder
        self._connected: Future[None] = Future()
        self._actors: dict[str, Any] = {}
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        sys.stdout = sys.stderr = _Log()

    def connect(self) -> None:
        import ray

        own: dict[str, Any] = {
            "address": "local",
            "num_cpus": 0,
            "num_gpus": 0,
            # On a machine that has a TPU, Ray would ask the cloud's metadata address about it.
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_temp_dir": str(self._folder),
        }
        where = {"address": self._address} if self._address else own
        ray.init(**where, namespace=_NAMESPACE, logging_level=logging.ERROR)
        self._connected.set_result(None)

    def read_requests(self) -> None:
        with ThreadPoolExecutor(32) as threads:
            for line in sys.stdin:
                threads.submit(self._answer, json.loads(line))
            self.exit(0)

    def _answer(self, request: dict[str, Any]) -> None:
        try:
            self._connected.result()
            result = getattr(self, request["do"])(**request["arguments"])
        except Exception as error:
            result = {"error": str(error).strip().splitlines()[-1] if str(error).strip() else repr(error)}
        self._answers.write(json.dumps({"id": request["id"], **result}) + "\n")

    def check(self) -> dict[str, Any]:
        """Fails or hangs if the head has gone. A driver never recovers from that, even if a new head starts."""
        import ray

        return {"nodes": len(ray.nodes())}  # type: ignore[no-untyped-call]

    def start(self, host_id: str, isolated: bool, avoid: list[str], settings: str, timeout: float) -> dict[str, Any]:
        import ray

        options: dict[str, Any] = {"name": f"host-{host_id}", "lifetime": "detached" if self._detached else None}
        if avoid and any(n["Alive"] and n["NodeID"] not in avoid for n in ray.nodes()):  # type: ignore[no-untyped-call]
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(avoid)})"}
        actor: Any = ray.remote(HostActor).options(num_cpus=0, scheduling_strategy="SPREAD", **options).remote()
        self._actors[host_id] = actor
        try:
            # The settings go in a call, which Ray does not keep, as they may hold passwords.
            started: dict[str, Any] = ray.get(actor.serve.remote(settings, host_id, isolated), timeout=timeout)
        except Exception:
            ray.kill(self._actors.pop(host_id))
            raise
        return started

    def kill(self, host_id: str, pid: int) -> dict[str, Any]:
        import ray

        # Ray first asks an actor to exit, and a frozen one keeps its locks until Ray loses patience.
        for child in psutil.Process().children(recursive=True) if host_id in self._actors else ():
            if child.pid == pid:
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ValueError):
            ray.kill(self._actors.pop(host_id, None) or ray.get_actor(f"host-{host_id}"))
        return {}

    def exit(self, code: int) -> NoReturn:
        """Ray holds nothing that matters, so there is nothing to wait for."""
        while children := [c for c in psutil.Process().children(recursive=True) if _alive(c)]:
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(code)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    address, lifetime, folder = sys.argv[1:]
    driver = Driver(address, lifetime == "detached", Path(folder))
    reader = threading.Thread(target=driver.read_requests)
    reader.start()
    try:
        driver.connect()
    except Exception as error:
        print(f"Ray did not start: {error}", file=sys.stderr)
        driver.exit(1)
    signal.signal(signal.SIGTERM, lambda *_: driver.exit(0))
    reader.join()
