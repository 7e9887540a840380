"""Repairs a conversation, whichever models made it, into turns that a vendor will accept."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from coterie.internal.v1.journal_pb2 import STOP_PAUSE, Message, Reply
from coterie.internal.v1.tasks_pb2 import Image

Fields = dict[str, msgspec.Raw]
"""A JSON object whose values are passed on unread."""

_GO_ON = "Continue."
_ONLY_IMAGES = "(See the attachment.)"
_NO_OUTPUT = "(no output)"
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NOT_IN_TOOL_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_decode_fields = msgspec.json.Decoder(Fields).decode


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: str
    """A JSON object."""
    extra: Fields | None
    result: str = _NO_OUTPUT
    is_error: bool = False


@dataclass(slots=True)
class Said:
    """What the user says before the model's next step."""

    text: str
    images: list[Image] = field(default_factory=list)


@dataclass(slots=True)
class Step:
    """A reply, with the results of its calls."""

    parts: list[str | Call | Fields]
    calls: list[Call]
    resumable: bool
    """The target paused here, and takes the step up again with no word from the user."""


@dataclass(frozen=True, slots=True)
class Target:
    provider: str
    call_id: re.Pattern[str]
    takes: Callable[[Fields], bool]
    """Whether an opaque part of this provider's goes back. The name may once have stood for another wire format."""
    resumes: bool = False


def turns(messages: Sequence[Message], target: Target) -> list[Said | Step]:
    """The user's texts and the model's steps. No text is blank, no two are adjacent, and the model is next."""
    found: list[Said | Step] = []
    ids: set[str] = set()
    unanswered: list[Call] = []
    for message in messages:
        kind = message.WhichOneof("kind")
        if kind == "user":
            if _blank(text := message.user):
                if not message.images:
                    continue
                text = _ONLY_IMAGES
            if found and isinstance(said := found[-1], Said):
                said.text += "\n\n" + text
            else:
                found.append(said := Said(text))
            said.images += message.images
        elif kind == "reply":
            step = _step(message.reply, target, ids)
            if step.parts:
                _give_floor(found)
                found.append(step)
                unanswered = step.calls[::-1]
        elif unanswered:
            call, result = unanswered.pop(), message.result
            call.is_error = result.is_error
            if not _blank(text := result.text):
                call.result = text
    _give_floor(found)
    return found


def _give_floor(found: list[Said | Step]) -> None:
    """Most models refuse to speak first, or twice in a row."""
    if not found or (isinstance(last := found[-1], Step) and not last.calls and not last.resumable):
        found.append(Said(_GO_ON))


def _step(reply: Reply, target: Target, ids: set[str]) -> Step:
    own = reply.provider == target.provider
    parts: list[str | Call | Fields] = []
    calls: list[Call] = []
    for part in reply.parts:
        if text := part.text:
            if not text.isspace():
                parts.append(text)
        elif part.HasField("call"):
            call = part.call
            arguments = call.arguments
            calls.append(
                Call(
                    _legal_id(call.id, target.call_id, ids),
                    _legal_name(call.name),
                    "{}" if _fields(arguments) is None else arguments,
                    _fields(part.call_extra) if own and part.call_extra else None,
                )
            )
            parts.append(calls[-1])
        elif own and (block := _fields(part.opaque)) and target.takes(block):
            parts.append(block)
    resumable = own and target.resumes and reply.stop == STOP_PAUSE
    # Reasoning that led to nothing is refused. A paused reply may end in a block that the vendor is working on.
    while parts and isinstance(last := parts[-1], dict) and (not resumable or is_thinking(last)):
        parts.pop()
    return Step(parts, calls, resumable)


def is_thinking(block: Fields) -> bool:
    return "type" in block and bytes(block["type"]) in (b'"thinking"', b'"redacted_thinking"')


def _blank(text: str) -> bool:
    return not text or text.isspace()


def _fields(source: str | bytes) -> Fields | None:
    try:
        return _decode_fields(source)
    except (ValueError, RecursionError):
        return None


def _legal_id(call_id: str, legal: re.Pattern[str], taken: set[str]) -> str:
    """Depends only on what came before, so that a growing conversation keeps its cached prefix."""
    if call_id in taken or not legal.fullmatch(call_id):
        call_id = f"{len(taken)}:{call_id}"
        # Nine letters and digits suit every vendor.
        while (call_id := hashlib.sha256(call_id.encode()).hexdigest()[:9]) in taken:
            pass
    taken.add(call_id)
    return call_id


def _legal_name(name: str) -> str:
    return name if _TOOL_NAME.fullmatch(name) else _NOT_IN_TOOL_NAME.sub("_", name[:64]) or "unnamed"
