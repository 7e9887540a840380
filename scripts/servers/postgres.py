"""A PostgreSQL server."""

import secrets
import shutil
import signal
import tempfile
from pathlib import Path
from urllib.parse import quote, urlencode

import psycopg

from coterie.tls import TlsFiles
from scripts.servers.accounts import STAND_IN, out_of_reach
from scripts.servers.ports import free_port
from scripts.servers.process import Process
from scripts.servers.programs import find
from scripts.servers.urls import USER, loopback_url


class Postgres(Process):
    """With `tls`, clients must show a certificate. Without `password`, any password will do."""

    # SIGTERM would wait for every client to leave.
    stop_signal = signal.SIGINT

    def __init__(self, folder: Path, tls: TlsFiles | None = None, password: str | None = None) -> None:
        self.port = free_port()
        self._home = folder.absolute() / "postgres"
        self._tls = tls
        self._password = password
        self.url = self._url("postgres")
        self._program = find("postgres")
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "jit": "off",
            # The default leaves files in /dev/shm after a kill.
            "dynamic_shared_memory_type": "mmap",
        }
        if tls:
            settings |= {"ssl": "on", "ssl_ca_file": "../ca", "ssl_cert_file": "../cert", "ssl_key_file": "../key"}
        super().__init__(
            [self._program.path, "-D", "data", *(f"--{name}={value}" for name, value in settings.items())],
            folder / "postgres.log",
            env=self._program.env,
            cwd=self._home,
            user=STAND_IN,
            ready=self._accepts,
        )

    def launch(self) -> None:
        if not self.running:
            self._move_in()
            self._configure()
        super().launch()

    def stop(self, grace: float = 10) -> None:
        super().stop(grace)
        if self._home.is_symlink():
            lodging = self._home.resolve()
            self._home.unlink()
            shutil.move(lodging, self._home)
            lodging.parent.rmdir()

    def create_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"coterie_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database: str) -> str:
        url = f"{loopback_url('postgresql', self.port, self._password or USER)}/{database}"
        if not (tls := self._tls):
            return url
        parameters = {"sslmode": "verify-full", "sslrootcert": tls.ca, "sslcert": tls.cert, "sslkey": tls.key}
        return f"{url}?{urlencode(parameters, safe='/', quote_via=quote)}"

    def _accepts(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    def _move_in(self) -> None:
        """Where the server's user cannot reach its files, they lodge in a temporary folder until `stop`."""
        if self._home.is_symlink() and not self._home.exists():
            self._home.unlink()
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if out_of_reach(self._home.resolve().parent):
            lodging = Path(tempfile.mkdtemp(prefix="coterie-postgres-", dir="/tmp"))
            lodging.chmod(0o711)
            self._home.symlink_to(shutil.move(self._home, lodging))

    def _configure(self) -> None:
        files = {"password": (self._password or USER).encode()}
        if self._tls:
            files |= {name: pem or b"" for name, pem in zip(("ca", "key", "cert"), self._tls.read(), strict=True)}
        for name, content in files.items():
            (self._home / name).touch(mode=0o600)
            (self._home / name).write_bytes(content)
        if STAND_IN:
            for path in (self._home, *self._home.rglob("*")):
                shutil.chown(path, STAND_IN)
        if not (self._home / "data").exists():
            options = f"-D data -U {USER} --pwfile=password --auth=scram-sha-256 -E UTF8 --locale=C --no-sync"
            command = [str(self._program.path.with_name("initdb")), *options.split()]
            with Process(command, self.log, env=self.env, cwd=self._home, user=STAND_IN) as initdb:
                if initdb.wait():
                    raise initdb.failure("failed")
        method = "scram-sha-256" if self._password else "trust"
        rule = "hostssl all all 127.0.0.1/32 {} clientcert=verify-ca" if self._tls else "host all all 127.0.0.1/32 {}"
        (self._home / "data/pg_hba.conf").write_text(rule.format(method) + "\n")
