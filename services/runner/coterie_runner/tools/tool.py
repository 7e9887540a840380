"""A tool is one typed function. Its docstring and signature are what the model is told."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec

from coterie.internal.v1.changes_pb2 import StoredProposal
from coterie.internal.v1.tasks_pb2 import Marks
from coterie.v1.runs_pb2 import Run, ToolCall
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.turn import Turn


@dataclass(frozen=True, slots=True)
class Outcome:
    """For a tool that has more to say than a string. Its text is not cut."""

    text: str
    is_error: bool = False
    # A child that the call waited for.
    child: Run | None = None
    proposal: StoredProposal | None = None
    marks: Marks | None = None


Function = Callable[..., Awaitable[str | Outcome]]


@dataclass(frozen=True)
class Tool:
    function: Function
    arguments: type[msgspec.Struct]
    offer: ToolOffer
    # It may run again after a restart, or after a store was out of reach.
    idempotent: bool
    # It leaves no trace but its result, so it need not wait for its call to be stored.
    only_reads: bool = False
    # It changes files or memory, so a step's calls of such tools run one after another.
    changes: bool = False
    # It has effects outside Coterie: it waits for approval if the agent requires that, and never runs in a test.
    outside: bool = False
    # Says why this one call must wait for approval, whatever the agent's settings.
    must_ask: Callable[[Turn, Mapping[str, Any]], str | None] | None = None
    # Fits the offer to a run, or withdraws it.
    tailor: Callable[[Turn, ToolOffer], ToolOffer | None] | None = None
    # Winds up a call whose run is stopping.
    stop: Callable[[Turn, ToolCall, Mapping[str, Any]], Awaitable[Outcome]] | None = None


def tool(**traits: Any) -> Callable[[Function], Tool]:
    """`traits` are fields of Tool. The function takes (turn, call) and then the model's arguments.

    It raises CoterieError to refuse.
    """

    def make(function: Function) -> Tool:
        hints = get_type_hints(function, include_extras=True)
        fields: list[Any] = [
            (name, hints[name]) if parameter.default is parameter.empty else (name, hints[name], parameter.default)
            for name, parameter in list(inspect.signature(function).parameters.items())[2:]
        ]
        arguments = msgspec.defstruct("Arguments", fields)
        schema = msgspec.json.schema(arguments)["$defs"]["Arguments"]
        del schema["title"]
        for field in schema["properties"].values():
            # An empty default means "not given", which is no value to offer.
            if field.get("default") in ("", []):
                del field["default"]
        description = " ".join((function.__doc__ or "").split())
        return Tool(
            function, arguments, ToolOffer(function.__name__, description, msgspec.json.encode(schema)), **traits
        )

    return make
