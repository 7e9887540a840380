"""`memory`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from coterie import limits
from coterie.client import Client
from coterie.errors import not_found
from coterie.memory import SCOPES, key_of, path_of
from coterie.names import quoted
from coterie.v1 import memory_pb2 as pb
from coterie_app.cli.output import json_option, pages, plain, read_text, show, show_table, with_default


def _tier_options(command: Callable[..., None]) -> Callable[..., None]:
    scope = click.option("--scope", type=click.Choice(list(SCOPES.values())), help="[default: personal, or agent]")
    return scope(click.option("--agent", default="", help="This agent's tier.")(json_option(command)))


def _tier(scope: str | None, agent: str) -> dict[str, Any]:
    return {"scope": scope and f"MEMORY_SCOPE_{scope.upper()}", "agent": agent}


def _entries(scope: str | None, agent: str) -> list[pb.Memory]:
    request = pb.ListMemoriesRequest(**_tier(scope, agent))
    return [entry for page in pages(Client().memory.list_memories, request) for entry in page.memories]


@click.group(cls=with_default("list"))
def memory() -> None:
    """Read and edit what agents remember: your own, an agent's, or the organization's."""


@memory.command("list")
@_tier_options
def list_(scope: str | None, agent: str, as_json: bool) -> None:
    """List a tier's entries."""
    show_table(as_json, map(plain, _entries(scope, agent)), ("key", "text"), "Nothing is remembered here.")


@memory.command("show")
@click.argument("key")
@_tier_options
def show_(key: str, scope: str | None, agent: str, as_json: bool) -> None:
    """Print an entry."""
    wanted = key_of(path_of(pb.MEMORY_SCOPE_PERSONAL, key))
    if (entry := next((entry for entry in _entries(scope, agent) if entry.key == wanted), None)) is None:
        raise not_found(f"that memory has no entry {quoted(key)}; `coterie memory list` shows them")
    show(as_json, plain(entry), entry.text)


@memory.command("set")
@click.argument("key")
@click.argument("text", default="-")
@_tier_options
def set_(key: str, text: str, scope: str | None, agent: str, as_json: bool) -> None:
    """Add or replace an entry, from TEXT or standard input."""
    if text == "-":
        text = read_text(sys.stdin.buffer.read(limits.MB), "the input")
    entry = Client().memory.put_memory(pb.PutMemoryRequest(key=key, text=text, **_tier(scope, agent))).memory
    show(as_json, plain(entry), f"Saved {entry.key} in {SCOPES[entry.scope]} memory.")


@memory.command()
@click.argument("key")
@_tier_options
def remove(key: str, scope: str | None, agent: str, as_json: bool) -> None:
    """Remove an entry."""
    Client().memory.delete_memory(pb.DeleteMemoryRequest(key=key, **_tier(scope, agent)))
    show(as_json, {"key": key}, "Removed.")
