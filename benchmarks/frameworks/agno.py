"""Agno, with its agents built once and their sessions in SQLite."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from benchmarks.frameworks.parts import model_client, tools
from benchmarks.workloads import AGENTS, PERSONA, Turn


@asynccontextmanager
async def agents(base_url: str, folder: Path) -> AsyncIterator[Turn]:
    async def turn(name: str, prompt: str) -> str:
        events = built[name].arun(prompt, session_id=uuid4().hex, stream=True)
        return "".join([event.content or "" async for event in events if isinstance(event, RunContentEvent)])

    # AsyncSqliteDb costs Agno more CPU a turn than this, and gives it fewer turns a second.
    db = SqliteDb(db_file=str(folder / "history.db"))
    async with model_client(base_url) as client:
        built = {
            name: Agent(
                name=name,
                model=OpenAIChat(id="m", base_url=base_url, api_key=client.api_key, async_client=client),
                system_message=PERSONA,
                tools=tools(group, folder, turn),
                db=db,
                add_history_to_context=True,
                telemetry=False,
            )
            for name, group in AGENTS.items()
        }
        yield turn
