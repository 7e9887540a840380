"""Decodes answers in Anthropic's Messages format."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_LENGTH, STOP_PAUSE, STOP_REFUSAL, Part, Reply
from coterie.v1.runs_pb2 import ToolCall, Usage
from coterie_runner.providers import faults
from coterie_runner.providers.decoding import PART_BYTES, Count, Decoder
from coterie_runner.providers.interface import Fault, ModelError

_WINDOW_FULL = "model_context_window_exceeded"


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(_Message, gc=False):
    """An event, or a whole message from a server that does not stream."""

    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | str | None = None
    error: Any = None


class _AnyDelta(msgspec.Struct, gc=False):
    delta: dict[str, Any]


_decode = msgspec.json.Decoder(_Event).decode
_decode_any_delta = msgspec.json.Decoder(_AnyDelta).decode


@dataclass(slots=True)
class _Block:
    fields: dict[str, Any]
    text: list[str] = field(default_factory=list)
    pieces: dict[str, list[str]] = field(default_factory=dict)
    """What deltas add to fields other than the text."""

    def part(self) -> Part:
        fields = self.fields
        added = {name: "".join(pieces) for name, pieces in self.pieces.items()}
        arguments = added.pop("partial_json", "")
        if fields.get("type") == "text":
            return Part(text="".join(self.text))
        if fields.get("type") == "tool_use":
            if not arguments and (given := fields.get("input")):
                arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
            call = ToolCall(id=str(fields.get("id") or ""), name=str(fields.get("name") or ""), arguments=arguments)
            return Part(call=call)
        for name, text in added.items():
            fields[name] = f"{fields.get(name) or ''}{text}"
        if arguments:
            try:
                fields["input"] = msgspec.json.decode(arguments)
            except (msgspec.DecodeError, RecursionError):  # Cut off by the output limit.
                fields["input"] = {}
        return Part(opaque=msgspec.json.encode(fields))


class AnthropicDecoder(Decoder):
    stops: ClassVar = {
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), STOP_DONE),
        **dict.fromkeys(("max_tokens", _WINDOW_FULL), STOP_LENGTH),
        "pause_turn": STOP_PAUSE,
        "refusal": STOP_REFUSAL,
    }

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._counts = _Usage()

    def reply(self) -> Reply:
        reply = super().reply()
        # Text is worth keeping. A call is not: it is cut off, or there is no room left for its result.
        if self.reason == _WINDOW_FULL and not any(part.text.strip() for part in reply.parts):
            raise ModelError(Fault.OVERFLOW, "the context window filled up before the model could answer")
        return reply

    def _frame(self, data: bytes) -> None:
        event = _decode(data)
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta:
            if delta.text is None:
                self._extend(event.index, _decode_any_delta(data).delta)
            else:
                block = self._by_index.get(event.index)
                if block is None or block.fields.get("type") != "text":
                    block = self._start(event.index, {"type": "text"})
                block.text.append(delta.text)
                self._fresh.append(delta.text)
        elif kind == "error" or event.error:
            raise faults.reported(data)
        elif kind == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif kind == "message_start" and isinstance(event.message, _Message):
            self._count(event.message.usage)
        elif kind == "message_delta":
            self.reason = (delta and delta.stop_reason) or self.reason
            self._count(event.usage)
        elif kind == "message_stop":
            self.ended = True
        elif kind == "message":
            for index, fields in enumerate(event.content or ()):
                self._start(index, fields)
            self.reason = event.stop_reason or ""
            self._count(event.usage)

    def _start(self, index: int, fields: dict[str, Any]) -> _Block:
        block = self._by_index[index] = _Block(fields)
        self._blocks.append(block)
        if fields.get("type") == "text" and isinstance(text := fields.pop("text", None), str):
            block.text.append(text)
            self._fresh.append(text)
        self._size += PART_BYTES + len(msgspec.json.encode(fields))
        return block

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        for name, piece in delta.items():
            if name != "type" and piece and isinstance(piece, str):
                if index not in self._by_index:
                    raise ModelError(Fault.TRANSIENT, "the stream adds to a block that it never started")
                self._by_index[index].pieces.setdefault(name, []).append(piece)
                self._size += len(piece.encode())

    def _count(self, usage: _Usage | None) -> None:
        """Counts are running totals, and an event may leave out those that have not changed."""
        counts = self._counts
        for name in _Usage.__struct_fields__:
            if count := getattr(usage, name, None):
                setattr(counts, name, count)
        read, written = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
        total = (counts.input_tokens or 0) + read + written
        if total or counts.output_tokens:
            self.usage = Usage(
                input_tokens=total,
                output_tokens=counts.output_tokens or 0,
                cache_read_tokens=read,
                cache_write_tokens=written,
            )

    def _parts(self) -> list[Part]:
        return [block.part() for block in self._blocks if block.fields.get("type") != "text" or any(block.text)]
