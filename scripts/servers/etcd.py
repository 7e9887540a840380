"""An etcd cluster."""

import base64
import json
import signal
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import Self

from coterie.tls import TlsFiles
from scripts.servers.ports import free_port
from scripts.servers.process import Process
from scripts.servers.programs import find
from scripts.servers.urls import USER, loopback_url, status_page


class Member(Process):
    # A graceful stop hands leadership on and waits for clients, which takes seconds. The log is synced anyway.
    stop_signal = signal.SIGKILL

    def __init__(self, folder: Path, port: int, scheme: str, password: str | None, flags: Sequence[str]) -> None:
        """Serves clients on `port`, its peers on the next, and metrics on the one after."""
        self.port = port
        self.url = loopback_url(scheme, port, password)
        clients, peers = loopback_url(scheme, port), loopback_url("http", port + 1)
        program = find("etcd")
        command = [
            str(program.path),
            f"--name={folder.name}",
            f"--data-dir={folder}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--listen-metrics-urls={loopback_url('http', port + 2)}",
            *flags,
        ]
        # etcd 3.4 does not start on Arm without this.
        env = {**program.env, "ETCD_UNSUPPORTED_ARCH": "arm64"}
        super().__init__(command, folder.with_suffix(".log"), env=env, ready=lambda: self._reports("has_leader"))

    def leads(self) -> bool:
        with suppress(OSError):
            return self._reports("is_leader")
        return False

    def _reports(self, gauge: str) -> bool:
        return f"\netcd_server_{gauge} 1\n" in status_page(self.port + 2, "/metrics")


class Etcd:
    """With `tls`, clients must show a certificate. The user with `password` may use the keys under "/"."""

    def __init__(
        self,
        folder: Path,
        members: int = 1,
        tls: TlsFiles | None = None,
        password: str | None = None,
        *,
        flags: Sequence[str] = (),
    ) -> None:
        self._tls = tls
        self._password = password
        self._secured = folder / "secured"
        # Members remember their peers' addresses, so a folder keeps its ports.
        record = folder / "ports.json"
        if not record.exists():
            folder.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps([free_port(3) for _ in range(members)]))
        ports = {f"member{index}": port for index, port in enumerate(json.loads(record.read_text()))}
        if len(ports) != members:
            raise ValueError(f"{folder} holds a cluster of {len(ports)} members, not {members}")
        peers = ",".join(f"{name}={loopback_url('http', port + 1)}" for name, port in ports.items())
        shared = [f"--initial-cluster={peers}", "--pre-vote", "--bcrypt-cost=4", "--logger=zap"]
        if members == 1:
            # Alone, a member cannot lose an election, but it still waits for one when it starts.
            shared += ["--heartbeat-interval=20", "--election-timeout=100"]
        if tls:
            shared += ["--client-cert-auth", f"--trusted-ca-file={tls.ca}"]
            shared += [f"--cert-file={tls.cert}", f"--key-file={tls.key}"]
        scheme = "https" if tls else "http"
        self.members = [
            Member(folder / name, port, scheme, password, [*shared, *flags]) for name, port in ports.items()
        ]
        self.url = ",".join(member.url for member in self.members)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        for member in self.members:
            member.launch()
        for member in self.members:
            member.wait_until_ready()
        if self._password and not self._secured.exists():
            self._require_password()
            self._secured.touch()

    def stop(self) -> None:
        self.kill()

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def restart(self) -> None:
        self.kill()
        self.start()

    def freeze(self) -> None:
        for member in self.members:
            member.freeze()

    def thaw(self) -> None:
        for member in self.members:
            member.thaw()

    def pids(self) -> list[int]:
        return [pid for member in self.members for pid in member.pids()]

    def leader(self, timeout: float = 30) -> Member:
        """Waits until exactly one member that answers says that it leads."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            leaders = [member for member in self.members if member.leads()]
            if len(leaders) == 1:
                return leaders[0]
            time.sleep(0.05)
        raise RuntimeError(f"etcd elected no leader within {timeout} s")

    def post(self, path: str, **request: object) -> None:
        """Calls etcd's JSON API as nobody in particular, which works until it requires a password."""
        port = self.members[0].port
        connection = (
            HTTPSConnection("127.0.0.1", port, timeout=30, context=self._tls.client_context())
            if self._tls
            else HTTPConnection("127.0.0.1", port, timeout=30)
        )
        with closing(connection):
            connection.request("POST", f"/v3/{path}", json.dumps(request))
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"etcd refused {path}: {response.read().decode()}")

    def _require_password(self) -> None:
        start, end = (base64.b64encode(key).decode() for key in (b"/", b"0"))
        for name in ("root", USER):
            self.post("auth/user/add", name=name, password=self._password)
            self.post("auth/role/add", name=name)
            self.post("auth/user/grant", user=name, role=name)
        self.post("auth/role/grant", name=USER, perm={"permType": "READWRITE", "key": start, "range_end": end})
        self.post("auth/enable")
