"""Ray nodes on loopback, for tests and development."""

import shutil
import socket
import sys
from pathlib import Path

import psutil

from coterie_app.ray_environment import make_ray_folder, ray_environment
from scripts.servers import Process, free_port


class RayCluster:
    """A head, and `workers` more nodes. Those need a network namespace, as some of their listeners bind everywhere."""

    def __init__(self, logs: Path, workers: int = 0) -> None:
        if workers and set(psutil.net_if_addrs()) != {"lo"}:
            raise RuntimeError("several Ray nodes on one machine need a network namespace that has only loopback")
        self._folder = make_ray_folder()
        self._environment = ray_environment(self._folder, loopback_only=not workers, own_cluster=True)
        self.token_file = self._folder / ".ray" / "auth_token"
        host, port = "127.0.0.2" if workers else "127.0.0.1", free_port()
        self.address = f"{host}:{port}"
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        self.head = self._node(logs / "ray-head.log", host, [*head, f"--ray-client-server-port={free_port()}"])
        self.workers = [
            self._node(logs / f"ray-worker{n}.log", f"127.0.0.{n + 3}", [f"--address={self.address}"])
            for n in range(workers)
        ]

    def _node(self, log: Path, host: str, flags: list[str]) -> Process:
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *flags),
            *(f"--node-ip-address={host}", "--num-cpus=0", "--num-gpus=0", '--resources={"TPU": 0}'),
            *("--object-store-memory=83886080", "--dashboard-agent-listen-port=0"),
            *("--min-worker-port=0", "--max-worker-port=0"),
        ]

        def ready() -> bool:
            head, _, port = self.address.partition(":")
            socket.create_connection((head, int(port)), 1).close()
            return any(map(_is_listening_raylet, node.pids()))

        node = Process(command, log, env=self._environment, cwd=self._folder, ready=ready)
        return node

    def start(self) -> None:
        # One at a time, as nodes that start together on one machine pick the same socket.
        for node in (self.head, *self.workers):
            node.start()

    def stop(self) -> None:
        for node in (*self.workers, self.head):
            node.kill()
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_listening_raylet(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return process.name() == "raylet" and any("raylet" in str(c.laddr) for c in process.net_connections("unix"))
    except psutil.Error:
        return False
