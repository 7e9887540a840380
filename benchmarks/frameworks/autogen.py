"""AutoGen AgentChat's round robin, with one model client for all meetings and their history in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import ModelInfo
from autogen_ext.models.openai import BaseOpenAIChatCompletionClient

from benchmarks.frameworks.parts import model_client
from benchmarks.workloads import MEETING_TURNS, PERSONA, SPEAKERS, Turn, last_word

MODEL = ModelInfo(vision=False, function_calling=True, json_output=False, structured_output=False, family="unknown")


@asynccontextmanager
async def agents(base_url: str, folder: Path, kind: type[AssistantAgent] = AssistantAgent) -> AsyncIterator[Turn]:
    async def meet(facilitator: str, topic: str) -> str:
        # An agent holds its conversation, so meetings cannot share one.
        speakers = [kind(name, model, system_message=PERSONA, model_client_stream=True) for name in SPEAKERS]
        events = RoundRobinGroupChat(speakers, max_turns=MEETING_TURNS).run_stream(
            task=topic, output_task_messages=False
        )
        return last_word([event.content async for event in events if isinstance(event, TextMessage)])

    async with model_client(base_url) as client:
        model = BaseOpenAIChatCompletionClient(client, create_args={"model": "m"}, model_info=MODEL)
        yield meet
