"""Setting up each contender: a peer in its own environment, or `coterie up` behind its HTTP endpoint."""

import asyncio
import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path

import aiohttp
import httpx2
import yaml

from benchmarks.processes import ROOT, environment, worker
from benchmarks.workloads import AGENTS, COLLEAGUES, FILES, PERSONA, Workload, drive

PEERS = ("agno", "openai_agents", "langgraph")
PEERS_HOME = ROOT / "benchmarks" / ".peers"
PEERS_LOCK = ROOT / "benchmarks" / "peers.txt"
COTERIE = (sys.executable, "-m", "coterie_app")
READY_SECONDS = 120


@dataclass(frozen=True)
class Contender:
    pids: Sequence[int]  # the roots of the process trees that it is charged for
    run: Callable[[Workload, int], float]  # does so many turns of a workload, and returns the seconds taken


@contextmanager
def peer(name: str, model_url: str, folder: Path) -> Iterator[Contender]:
    _install_peers()
    _write_files(folder)
    with worker(name, PEERS_HOME / "bin" / "python", "-m", "benchmarks.peer", name, model_url, folder) as process:
        yield Contender([process.pid], lambda workload, turns: process.ask(asdict(workload), turns))


def _install_peers() -> None:
    installed = PEERS_HOME / PEERS_LOCK.name
    if not installed.exists() or installed.read_bytes() != PEERS_LOCK.read_bytes():
        uv = (sys.executable, "-m", "uv", "--quiet")
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, PEERS_HOME], check=True)
        subprocess.run([*uv, "pip", "sync", "--python", PEERS_HOME, PEERS_LOCK], check=True)
        shutil.copy(PEERS_LOCK, installed)


def _write_files(folder: Path) -> None:
    for path, text in FILES.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


@dataclass(frozen=True)
class Server:
    pid: int
    url: str
    token: str
    env: dict[str, str]

    def command(self, *arguments: str | Path) -> str:
        """Run the `coterie` command as the admin, and return what it printed."""
        login = {**self.env, "COTERIE_URL": self.url, "COTERIE_TOKEN": self.token}
        return subprocess.check_output([*COTERIE, *arguments], env=login, text=True)


@contextmanager
def coterie(model_url: str, folder: Path, wire: str, up: Sequence[str], charge: Sequence[int]) -> Iterator[Contender]:
    with coterie_up(model_url, folder, wire, up) as server:
        server.command("apply", _write_organization(folder / "organization"))
        yield Contender([server.pid, *charge], lambda workload, turns: asyncio.run(_load(server, workload, turns)))


@contextmanager
def coterie_up(model_url: str, folder: Path, wire: str, up: Sequence[str]) -> Iterator[Server]:
    """A new server that has the scripted model as its provider, and no agents."""
    port, data = _free_port_pair(), folder / "data"
    url = f"http://127.0.0.1:{port}"
    env = environment(XDG_CONFIG_HOME=str(folder / "config"))
    command = [*COTERIE, "up", "--data", str(data), "--port", str(port), *up]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            _wait_until_ready(process, url)
            server = Server(process.pid, url, (data / "admin.token").read_text().strip(), env)
            base_url = model_url + "/v1" if wire == "openai" else model_url
            server.command("provider", "add", "local", "--kind", wire, "--base-url", base_url, "--model", "m")
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def _free_port_pair() -> int:
    """A free port whose successor, which gRPC takes, is free too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError):
            port: int = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def _wait_until_ready(server: "subprocess.Popen[bytes]", url: str) -> None:
    deadline = time.monotonic() + READY_SECONDS
    with httpx2.Client(trust_env=False) as http:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if http.get(url + "/readyz").is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError("`coterie up` did not become ready; any error of its own is above")


def write_agent(organization: Path, name: str, /, **settings: object) -> Path:
    home = organization / "agents" / name
    home.mkdir(parents=True, exist_ok=True)
    (home / "AGENT.md").write_text(f"---\n{yaml.safe_dump(settings)}---\n{PERSONA}\n")
    return home


def _write_organization(folder: Path) -> Path:
    for name, group in AGENTS.items():
        settings = {
            "tools": [group] if group else [],
            "permissions": {"read_workspace": True},
            "delegates_to": list(COLLEAGUES) if group == "delegation" else [],
        }
        home = write_agent(folder, name, **settings)
        if group == "files":
            _write_files(home)
    return folder


async def _load(server: Server, workload: Workload, turns: int) -> float:
    headers = {"Authorization": f"Bearer {server.token}"}
    async with aiohttp.ClientSession(server.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as http:
        return await drive(partial(_turn, http), workload, turns)


async def _turn(http: aiohttp.ClientSession, agent: str, prompt: str) -> str:
    request = {"model": agent, "messages": [{"role": "user", "content": prompt}], "stream": True}
    async with http.post("/v1/chat/completions", json=request) as response:
        body = await response.text()
    if response.status != HTTPStatus.OK:
        raise RuntimeError(f"Coterie answered {response.status}: {body}")
    chunks = [json.loads(line.removeprefix("data:")) for line in body.split("\n") if line.startswith("data: {")]
    if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
        raise RuntimeError(f"Coterie's stream failed: {errors[0]}")
    return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
