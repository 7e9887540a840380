"""LangGraph through `create_agent`, with its graphs compiled once and their checkpoints in SQLite."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.frameworks.parts import model_client, tools
from benchmarks.workloads import AGENTS, PERSONA, Turn


@asynccontextmanager
async def agents(base_url: str, folder: Path) -> AsyncIterator[Turn]:
    async def turn(name: str, prompt: str) -> str:
        thread = {"configurable": {"thread_id": uuid4().hex}}
        stream = built[name].astream({"messages": [("user", prompt)]}, thread, stream_mode="messages")
        return "".join([message.content async for message, _ in stream if isinstance(message, AIMessageChunk)])

    async def child_turn(name: str, prompt: str) -> str:
        # Outside its parent's context, a child's deltas do not also pass through the parent's callbacks.
        return await asyncio.create_task(turn(name, prompt), context=contextvars.Context())

    async with model_client(base_url) as client, AsyncSqliteSaver.from_conn_string(str(folder / "history.db")) as saver:
        model = ChatOpenAI(
            model="m",
            base_url=base_url,
            api_key=client.api_key,
            root_async_client=client,
            async_client=client.chat.completions,
            use_responses_api=False,
            stream_chunk_timeout=None,  # a timer around every delta
        )
        built = {
            name: create_agent(model, tools(group, folder, child_turn), system_prompt=PERSONA, checkpointer=saver)
            for name, group in AGENTS.items()
        }
        yield turn
