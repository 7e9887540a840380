"""A tool is one typed function. Its docstring and signature are what the model is told."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec

from coterie.v1.runs_pb2 import ToolCall, Usage
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.turn import Turn


@dataclass(frozen=True, slots=True)
class Outcome:
    """For a tool that has more to say than a string. Its text is not cut."""

    text: str
    is_error: bool = False
    child_usage: Usage | None = None


Function = Callable[..., Awaitable[str | Outcome]]


@dataclass(frozen=True)
class Tool:
    function: Function
    group: str
    switch: str
    # It may run again after a restart, or after a store was out of reach.
    idempotent: bool
    arguments: type[msgspec.Struct]
    offer: ToolOffer
    # Fits the offer to a run, or withdraws it.
    tailor: Callable[[Turn, ToolOffer], ToolOffer | None] | None
    # Winds up a call whose run is stopping.
    stop: Callable[[Turn, ToolCall], Awaitable[Outcome]] | None


def tool(
    *,
    group: str,
    switch: str,
    idempotent: bool,
    tailor: Callable[[Turn, ToolOffer], ToolOffer | None] | None = None,
    stop: Callable[[Turn, ToolCall], Awaitable[Outcome]] | None = None,
) -> Callable[[Function], Tool]:
    """The function takes (turn, call) and then the model's arguments. It raises CoterieError to refuse."""

    def make(function: Function) -> Tool:
        hints = get_type_hints(function, include_extras=True)
        fields: list[Any] = [
            (name, hints[name]) if parameter.default is parameter.empty else (name, hints[name], parameter.default)
            for name, parameter in list(inspect.signature(function).parameters.items())[2:]
        ]
        arguments = msgspec.defstruct("Arguments", fields)
        schema = msgspec.json.schema(arguments)["$defs"]["Arguments"]
        del schema["title"]
        description = " ".join((function.__doc__ or "").split())
        offer = ToolOffer(function.__name__, description, msgspec.json.encode(schema))
        return Tool(function, group, switch, idempotent, arguments, offer, tailor, stop)

    return make
