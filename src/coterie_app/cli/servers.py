"""`up` and `serve`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from coterie import limits
from coterie.errors import invalid
from coterie.tls import TlsFiles
from coterie_app.settings import LOOPBACK, SERVICES, Settings, host_port

_HTTP_PORT = 8420
_GRPC_PORT = 8421


def _option(name: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(f"--{name}", envvar=f"COTERIE_{name.upper().replace('-', '_')}", show_envvar=True, **settings)


def _server_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _option(
            "host-queue", type=click.IntRange(0), default=Settings.host_queue, help="Runs that may wait on a host."
        ),
        _option(
            "host-capacity", type=click.IntRange(1), default=Settings.host_capacity, help="Runs at once on a host."
        ),
        _option("hosts", type=click.IntRange(1, limits.HOSTS), help="The number of hosts.  [default: 2]"),
        _option("key-file", type=click.Path(dir_okay=False), help="The operator's key.  [default: DATA/secret.key]"),
        _option("ray", default="", metavar="ADDRESS", help="The head of a Ray cluster to put the hosts on."),
        _option("database", default="", metavar="URL", help="PostgreSQL, for the records."),
        _option("nats", default="", metavar="URL[,URL]", help="NATS with JetStream, for the bus."),
        _option("etcd", default="", metavar="URL[,URL]", help="etcd, for the registry."),
        _option("bind", default=LOOPBACK, show_default=True, help="The address to listen on. Others need TLS."),
    ):
        command = option(command)
    return command


def _tls(prefix: str) -> TlsFiles:
    files = {}
    for part in ("ca", "cert", "key"):
        variable = f"COTERIE_{prefix}_{part.upper()}"
        if path := os.environ.get(variable):
            if not os.access(path, os.R_OK):
                raise invalid(f"{variable} names {path}, which cannot be read")
            files[part] = os.path.abspath(path)
    if ("cert" in files) != ("key" in files):
        raise invalid(f"COTERIE_{prefix}_CERT and COTERIE_{prefix}_KEY go together; set both")
    return TlsFiles(**files)


def read_settings(key_file: str, **given: Any) -> Settings:
    tls, http_tls = _tls("TLS"), _tls("HTTP_TLS")
    return Settings(
        key_file=os.path.abspath(key_file),
        tls=tls,
        http_tls=http_tls if http_tls.cert else tls,
        etcd_tls=_tls("ETCD"),
        nats_tls=_tls("NATS"),
        plaintext=os.environ.get("COTERIE_PLAINTEXT") == "1",
        **given,
    )


def default_data() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "coterie"


@click.command()
@_option("data", type=click.Path(path_type=Path), help="The data folder.  [default: ~/.local/share/coterie]")
@click.option(
    "--port", type=click.IntRange(1, 65534), default=_HTTP_PORT, show_default=True, help="gRPC takes the next."
)
@_server_options
def up(data: Path | None, port: int, key_file: str | None, database: str, bind: str, **given: Any) -> None:
    """Run everything, in the foreground."""
    from coterie_app import startup

    data = (data or default_data()).expanduser().absolute()
    own = os.environ.get("COTERIE_ADVERTISE") or (LOOPBACK if bind in ("0.0.0.0", "::") else bind)
    startup.up(
        read_settings(
            key_file or str(data / "secret.key"),
            admin_token_file=str(data / "admin.token"),
            data=str(data),
            database=database or str(data / "records.db"),
            bind=bind,
            http_port=port,
            grpc_port=port + 1,
            addresses=dict.fromkeys(SERVICES, host_port(own, port + 1)),
            **given,
        )
    )


@click.command()
@click.argument("service", type=click.Choice(SERVICES))
@click.option(
    "--port", type=click.IntRange(1, 65535), help=f"[default: {_HTTP_PORT} for the gateway, else {_GRPC_PORT}]"
)
@_option("admin-token-file", default="admin.token", show_default=True, help="Where a first start puts admin's token.")
@_server_options
def serve(service: str, port: int | None, key_file: str | None, admin_token_file: str, **given: Any) -> None:
    """Run one service of a cluster.

    COTERIE_REGISTRY, COTERIE_RUNNER and so on give the addresses of the others.
    """
    from coterie_app import startup

    if not key_file:
        raise invalid("every service needs the same --key-file; `openssl rand -hex 32` makes a key")
    ports = {"http_port": port or _HTTP_PORT} if service == "gateway" else {"grpc_port": port or _GRPC_PORT}
    addresses = {name: os.environ.get(f"COTERIE_{name.upper()}", "") for name in SERVICES}
    token_file = os.path.abspath(admin_token_file)
    startup.serve(read_settings(key_file, admin_token_file=token_file, addresses=addresses, **ports, **given), service)
