"""What the loop needs of a provider, in no vendor's words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from coterie.internal.v1.journal_pb2 import Message, Reply
from coterie.v1.runs_pb2 import Usage


@dataclass(frozen=True, slots=True)
class ToolOffer:
    name: str
    description: str
    schema: bytes
    """JSON Schema of the arguments."""


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str
    """The agent's system prompt, the same in all of its sessions."""
    instructions: str
    """What this session adds to it. Often empty."""
    messages: Sequence[Message]
    """Starts with a user's message. The results of a reply's calls follow it, one for each call, in its order."""
    tools: Sequence[ToolOffer]


class Fault(Enum):
    TRANSIENT = auto()
    """The same request may work soon: a 5xx, a rate limit, a broken connection or stream."""
    OVERFLOW = auto()
    """The request does not fit the model's context window."""
    PERMANENT = auto()
    """This model will not take the request: a bad key, an unknown model, no credit."""


class ModelError(Exception):
    """A failed attempt. Its message holds no key."""

    def __init__(
        self, fault: Fault, message: str, *, retry_after: float | None = None, usage: Usage | None = None
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.message = message
        self.retry_after = retry_after
        self.usage = usage


class Adapter(Protocol):
    async def stream(
        self, model: str, request: Request, max_output_tokens: int | None, on_text: Callable[[str], None]
    ) -> Reply:
        """Makes one attempt, with no retry. The pieces given to `on_text` add up to the text of the reply.

        Sets the reply's parts, provider, model, stop, stop_detail and usage (without a cost). Call ids are
        as the provider sent them, so they may be empty or repeated. Raises ModelError.
        """

    async def close(self) -> None: ...
