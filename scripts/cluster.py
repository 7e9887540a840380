"""A whole cluster on loopback: etcd, NATS, PostgreSQL, Ray, and each service in a process of its own.

`make cluster` runs it for development. The tests use the same class.
"""

import argparse
import secrets
import signal
import socket
import ssl
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from coterie.private_files import write_private
from coterie.rpc.calling import TLS_NAME
from coterie_app.settings import SERVICES
from scripts.ray_nodes import RayCluster
from scripts.servers import Etcd, Nats, Postgres, Process, free_port, make_certificates

COTERIE = (sys.executable, "-m", "coterie_app")
# A development cluster must never adopt a real provider's key.
NO_KEYS = {"ANTHROPIC_API_KEY": "", "OPENAI_API_KEY": ""}


def answers(url: str, ca: str = "") -> bool:
    """Whether a gateway is ready. Raises OSError if it is not."""
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca) if ca else None)
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(
        f"{url}/readyz", timeout=5
    ) as response:
        return bool(response.status == 200)


def _listens(port: int) -> bool:
    socket.create_connection(("127.0.0.1", port), 1).close()
    return True


class Cluster:
    def __init__(
        self,
        folder: Path,
        *,
        secure: bool = False,
        etcd_members: int = 1,
        ray_workers: int = 0,
        replicas: int = 1,
        port: int = 0,
    ) -> None:
        """`secure` puts TLS and a password on everything."""
        self.folder = folder = folder.resolve()
        self.tls = tls = make_certificates(folder / "tls", [TLS_NAME]) if secure else None
        password = secrets.token_hex(8) if secure else None
        self.etcd = Etcd(folder / "etcd", members=etcd_members, tls=tls, password=password)
        self.nats = Nats(folder / "nats", tls=tls, password=password)
        self.postgres = Postgres(folder / "postgres", tls=tls, password=password)
        self.ray = RayCluster(folder / "logs", ray_workers)
        self.key_file = folder / "secret.key"
        self.token_file = folder / "admin.token"
        self.ports = {service: [free_port() for _ in range(replicas)] for service in SERVICES}
        self.ports["gateway"][0] = port or self.ports["gateway"][0]
        self.urls = [f"http{'s' if secure else ''}://127.0.0.1:{port}" for port in self.ports["gateway"]]
        self.environment = {
            **NO_KEYS,
            **{f"COTERIE_{s.upper()}": ",".join(f"127.0.0.1:{p}" for p in self.ports[s]) for s in SERVICES},
            **{
                f"COTERIE_{prefix}_{part.upper()}": path
                for prefix in ("TLS", "ETCD", "NATS")
                for part, path in (vars(tls) if tls else {}).items()
            },
            "COTERIE_ETCD": self.etcd.url,
            "COTERIE_NATS": self.nats.url,
            "COTERIE_DATABASE": self.postgres.url,
            "COTERIE_RAY": self.ray.address,
            "COTERIE_KEY_FILE": str(self.key_file),
            "COTERIE_ADMIN_TOKEN_FILE": str(self.token_file),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.ray.token_file),
        }
        self.services = {
            service: [
                Process(
                    [*COTERIE, "serve", service, "--port", str(port)],
                    folder / "logs" / f"{service}{index}.log",
                    env=self.environment,
                    ready=partial(_listens, port),
                )
                for index, port in enumerate(ports)
            ]
            for service, ports in self.ports.items()
        }
        self._exits = ExitStack()

    @property
    def token(self) -> str:
        return self.token_file.read_text().strip()

    def start_servers(self) -> None:
        if not self.key_file.exists():
            write_private(self.key_file, secrets.token_hex(32))
        servers = (self.etcd, self.nats, self.postgres, self.ray)
        for server in servers:
            self._exits.callback(server.stop)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda server: server.start(), servers))

    def start_services(self) -> None:
        """All at once, as an orchestrator would."""
        processes = [process for replicas in self.services.values() for process in replicas]
        self._exits.callback(self._stop_all, processes)
        for process in processes:
            process.launch()
        for process in processes:
            process.wait_until_ready(120)
        self.wait_until_ready()

    def _stop_all(self, processes: list[Process]) -> None:
        with ThreadPoolExecutor(len(processes)) as threads:
            list(threads.map(Process.stop, processes))

    def wait_until_ready(self, timeout: float = 90) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(OSError):
                if all(answers(url, self.tls.ca if self.tls else "") for url in self.urls):
                    return
            time.sleep(0.1)
        raise self.services["runner"][0].failure("did not bring a host up")

    def __enter__(self) -> Self:
        try:
            self.start_servers()
            self.start_services()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        self._exits.close()

    def __exit__(self, *_: object) -> None:
        self.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(".cluster"))
    parser.add_argument("--port", type=int, default=8420)
    parser.add_argument("--replicas", type=int, default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Cluster(options.data, replicas=options.replicas, port=options.port) as cluster:
        print(f"The cluster is ready. Its logs are in {cluster.folder / 'logs'}, and Ctrl-C stops it. To use it:")
        print(f"  export COTERIE_URL={cluster.urls[0]} COTERIE_TOKEN=$(cat {cluster.token_file})", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
