"""A NATS server with JetStream."""

import shutil
from pathlib import Path

from coterie.tls import TlsFiles
from scripts.servers.ports import free_port
from scripts.servers.process import Process
from scripts.servers.programs import find
from scripts.servers.urls import USER, loopback_url, status_page


class Nats(Process):
    """With `tls`, clients must show a certificate. A `token` takes the place of a password."""

    def __init__(
        self, folder: Path, tls: TlsFiles | None = None, password: str | None = None, *, token: str | None = None
    ) -> None:
        self.port = free_port(2)
        self.monitor_port = self.port + 1
        self.url = loopback_url("tls" if tls else "nats", self.port, password)
        self._data = folder / "data"
        program = find("nats-server")
        command: list[str | Path] = [program.path, "--jetstream", "--store_dir", self._data]
        command += ["--addr=127.0.0.1", f"--port={self.port}", f"--http_port={self.monitor_port}"]
        if tls:
            command += ["--tlsverify", "--tlscacert", tls.ca, "--tlscert", tls.cert, "--tlskey", tls.key]
        if password:
            command += ["--user", USER, "--pass", password]
        if token:
            command += ["--auth", token]
            self.url = self.url.replace("://", f"://{token}@")
        super().__init__(
            command,
            folder / "nats.log",
            env=program.env,
            ready=lambda: bool(status_page(self.monitor_port, "/healthz")),
        )

    def wipe(self) -> None:
        if self.running:
            raise RuntimeError("stop or kill NATS before wiping its data")
        if self._data.exists():
            shutil.rmtree(self._data)
