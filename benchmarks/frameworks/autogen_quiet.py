"""AutoGen with agents that stream from the model but publish only whole turns, as Coterie's meetings do."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, ModelClientStreamingChunkEvent
from autogen_core import CancellationToken

from benchmarks.frameworks import autogen


class QuietAgent(AssistantAgent):
    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncIterator[object]:
        async for event in super().on_messages_stream(messages, cancellation_token):
            if type(event) is not ModelClientStreamingChunkEvent:
                yield event


agents = partial(autogen.agents, kind=QuietAgent)
