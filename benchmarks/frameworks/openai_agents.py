"""The OpenAI Agents SDK over chat completions, with its agents built once and their sessions in SQLite."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from uuid import uuid4

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled

from benchmarks.frameworks.parts import model_client, tools
from benchmarks.workloads import AGENTS, PERSONA, Turn


@asynccontextmanager
async def agents(base_url: str, folder: Path) -> AsyncIterator[Turn]:
    async def turn(name: str, prompt: str) -> str:
        with closing(SQLiteSession(uuid4().hex, folder / "history.db")) as session:
            events = Runner.run_streamed(built[name], prompt, session=session).stream_events()
            raw = (event.data async for event in events if event.type == "raw_response_event")
            return "".join([data.delta async for data in raw if data.type == "response.output_text.delta"])

    set_tracing_disabled(True)
    async with model_client(base_url) as client:
        built = {
            name: Agent(
                name=name,
                model=OpenAIChatCompletionsModel("m", client),
                instructions=PERSONA,
                tools=[function_tool(tool) for tool in tools(group, folder, turn)],
            )
            for name, group in AGENTS.items()
        }
        yield turn
