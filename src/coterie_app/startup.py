"""`coterie up` and `coterie serve`: the checks that come first, and the life of the process."""

import asyncio
import errno
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import uvloop

from coterie.client.login import Login, save_login, saved_login
from coterie.errors import Code, CoterieError, invalid
from coterie.private_files import write_private
from coterie_app.launcher import RayLauncher
from coterie_app.settings import LOOPBACK, SERVICES, Settings, host_port

if TYPE_CHECKING:
    from coterie_app.services import Wiring

_NEEDS = {
    "registry": ("etcd", "database"),
    "runner": ("etcd", "database", "nats", "ray"),
    "workspace": ("database",),
    "meetings": ("database",),
}


def _refuse(message: str) -> CoterieError:
    return CoterieError(Code.FAILED_PRECONDITION, message)


def _check_listeners(settings: Settings) -> None:
    for port, tls, use in ((settings.http_port, settings.http_tls, "HTTP"), (settings.grpc_port, settings.tls, "gRPC")):
        if not port:
            continue
        settings.require_safe(settings.bind, tls)
        try:
            socket.create_server(
                (settings.bind, port), family=socket.AF_INET6 if ":" in settings.bind else socket.AF_INET
            ).close()
        except OSError as error:
            why = (
                "is in use"
                if error.errno == errno.EADDRINUSE
                else f"cannot be opened ({os.strerror(error.errno or 0)})"
            )
            raise _refuse(f"port {port}, for {use}, {why}; stop what has it, or choose another with --port") from None


def _run(settings: Settings, services: Collection[str], announce: Callable[["Wiring"], Awaitable[None]]) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    with ExitStack() as exits:
        launcher = RayLauncher(settings) if "runner" in services else None
        if launcher:
            exits.callback(launcher.close)
        # This takes seconds, which Ray uses to start.
        from coterie_app.services import run_services

        uvloop.run(run_services(settings, services, launcher, announce))


def up(settings: Settings) -> None:
    data = Path(settings.data)
    if data.exists() and not data.is_dir():
        raise invalid(f"{data} is a file; give --data a folder")
    os.umask(0o077)
    data.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(data / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise _refuse(
            f"the data folder {data} is in use by another `coterie up`; stop it, or give another --data"
        ) from None
    with lock:
        _check_listeners(settings)
        key_file, token_file = Path(settings.key_file), Path(settings.admin_token_file)
        if not key_file.exists():
            if (data / "registry.db").exists():
                raise _refuse(f"the key file {key_file} is missing; restore it, or set COTERIE_KEY_FILE")
            write_private(key_file, secrets.token_hex(32) + "\n")
        local = LOOPBACK if settings.bind in ("0.0.0.0", "::") else settings.bind
        url = f"http{'s' if settings.http_tls.cert else ''}://{host_port(local, settings.http_port)}"

        async def announce(wiring: "Wiring") -> None:
            _keep_login(url, token_file, wiring.is_new)
            while await wiring.health.not_ready():
                await asyncio.sleep(0.05)
            print(f"Coterie is ready at {url} (gRPC on port {settings.grpc_port}), with its data in {data}.")
            if wiring.is_new:
                print(f"You are signed in as admin. The token is in {token_file}.")
            if not wiring.directory.providers:
                print("Next: coterie provider add NAME --kind openai|anthropic --model M [--base-url URL]")

        _run(settings, SERVICES, announce)


def _keep_login(url: str, token_file: Path, is_new: bool) -> None:
    """Signs the operator in at the first start, and follows a change of port."""
    try:
        token, saved = token_file.read_text().strip(), None if is_new else saved_login()
        if saved is None or saved.token == token:
            save_login(Login(url, token))
    except (OSError, CoterieError) as error:
        if is_new:
            print(f"The login could not be saved ({error}). Set COTERIE_TOKEN from {token_file}.")


def serve(settings: Settings, service: str) -> None:
    for name in _NEEDS.get(service, ()):
        if not getattr(settings, name):
            raise invalid(f"the {service} needs --{name} or COTERIE_{name.upper()}; `coterie up` runs without servers")
    if service == "runner":
        for needed in ("registry", "delegation", "meetings"):
            settings.address(needed)
    _check_listeners(settings)

    async def announce(wiring: "Wiring") -> None:
        print(f"The {service} is serving on {host_port(settings.bind, settings.http_port or settings.grpc_port)}.")
        if wiring.is_new:
            print(f"This is a new organization. The token of its user admin is in {settings.admin_token_file}.")

    _run(settings, [service], announce)
