"""What the peers share: the model client, and tools that do what Coterie's do."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.workloads import Turn

Tool = Callable[..., Awaitable[str]]


def model_client(base_url: str) -> AsyncOpenAI:
    """The SDK on its aiohttp transport, which costs less CPU than its default one."""
    return AsyncOpenAI(base_url=base_url, api_key="unused", http_client=DefaultAioHttpClient())


def tools(group: str | None, folder: Path, turn: Turn) -> list[Tool]:
    # A small local file is cheaper to read in place than on a thread.
    async def files_read(path: str) -> str:
        """Read a file."""
        return (folder / path).read_text()

    async def delegate(to: str, task: str) -> str:
        """Hand a task to a colleague and wait for the answer."""
        return await turn(to, task)

    groups: dict[str | None, list[Tool]] = {None: [], "files": [files_read], "delegation": [delegate]}
    return groups[group]
