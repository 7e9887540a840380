"""Decodes Chat Completions answers, as OpenAI and the many servers that imitate it send them."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_LENGTH, STOP_REFUSAL, Part, Reply
from coterie.v1.runs_pb2 import ToolCall, Usage
from coterie_runner.providers import faults
from coterie_runner.providers.decoding import PART_BYTES, Count, Decoder
from coterie_runner.providers.interface import Fault, ModelError


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Piece(msgspec.Struct, gc=False):
    """Mistral's reasoning models send content as a list of these."""

    text: str | None = None
    thinking: "list[_Piece] | None" = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None
    function_call: _Function | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None
    prompt_cache_hit_tokens: Count | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: bytes = b""

    def is_whole(self) -> bool:
        try:
            msgspec.json.decode("".join(self.arguments), type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        return True


class OpenAIDecoder(Decoder):
    stops: ClassVar = {
        **dict.fromkeys(("stop", "tool_calls", "tool_call", "function_call"), STOP_DONE),
        **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "tool_use"), STOP_DONE),
        **dict.fromkeys(("length", "max_tokens", "model_length"), STOP_LENGTH),
        **dict.fromkeys(("content_filter", "refusal", "safety", "recitation", "prohibited_content"), STOP_REFUSAL),
    }

    def __init__(self) -> None:
        super().__init__()
        self._refused = False
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._by_id: dict[tuple[int | None, str], _Call] = {}
        self._by_index: dict[int | None, _Call] = {}

    def reply(self) -> Reply:
        if self.reason.lower() in ("error", "abort", "network_error", "insufficient_system_resource"):
            raise ModelError(Fault.TRANSIENT, f"the provider gave up on the answer (finish reason: {self.reason})")
        reply = super().reply()
        if self._refused:
            reply.stop, reply.stop_detail = STOP_REFUSAL, "refusal"
        return reply

    def _frame(self, data: bytes) -> None:
        chunk = _decode(data)
        if chunk.usage:
            self._count(chunk.usage)
        if chunk.error or chunk.object == "error":
            raise faults.reported(data)
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.error:
            raise faults.reported(msgspec.json.encode(choice.error))
        if choice.finish_reason:
            self.reason = choice.finish_reason
        delta = choice.delta
        if delta is None:
            # Some servers close a stream with the whole message once more.
            if choice.message is None or self._size or any(self._fresh):
                return
            delta = choice.message
            for index, call in enumerate(delta.tool_calls or ()):
                call.index = index
        if isinstance(delta.content, str):
            self._fresh.append(delta.content)
        elif delta.content:
            self._pieces(delta.content)
        if delta.refusal:
            self._refused = True
            self._fresh.append(delta.refusal)
        if delta.reasoning:
            self._think("reasoning", delta.reasoning)
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        if delta.reasoning_details:
            for detail in delta.reasoning_details:
                self._detail(detail)
        if delta.tool_calls:
            for call in delta.tool_calls:
                self._call(call)
        elif delta.function_call:
            self._call(_CallDelta(function=delta.function_call))

    def _pieces(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            self._fresh.append(piece.text or "")
            for thought in piece.thinking or ():
                self._think("thinking", thought.text or "")

    def _think(self, name: str, text: str) -> None:
        self._size += len(text.encode())
        self._reasoning.setdefault(name, []).append(text)

    def _detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams a block of reasoning in fragments. Its signature holds only for the whole."""
        last = self._details[-1] if self._details else {}
        name = "summary" if detail.get("type") == "reasoning.summary" else "text"
        before, more = last.get(name) or "", detail.get(name) or ""
        if (
            detail.get("type") in ("reasoning.text", "reasoning.summary")
            and all(last.get(key) == detail.get(key) for key in ("type", "index"))
            and not last.get("signature")
        ):
            news = {key: value for key, value in detail.items() if value and value != last.get(key)}
            self._size += len(str(more)) + sum(len(str(value)) for key, value in news.items() if key != name)
            last |= news | {name: f"{before}{more}"}
        else:
            self._size += PART_BYTES + len(msgspec.json.encode(detail))
            self._details.append(detail)

    def _call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        arguments = "" if function.arguments is None else function.arguments
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        call = self._continued(delta, function.name or "", arguments)
        if call is None:
            call = _Call("")
            self._calls.append(call)
            self._size += PART_BYTES + len(delta.id or "") + len(function.name or "")
        self._by_index[delta.index] = self._by_index[None] = call
        if delta.id and not call.id:
            call.id = delta.id
            self._by_id[delta.index, delta.id] = call
        if function.name and function.name != call.name:
            # A name comes whole, again and again, or in pieces.
            call.name = function.name if function.name.startswith(call.name) else call.name + function.name
            self._size += len(function.name)
        if arguments:
            if call.arguments == ["{}"]:  # A placeholder that opened the call.
                call.arguments.clear()
            call.arguments.append(arguments)
        if delta.extra_content:
            call.extra = msgspec.json.encode({"extra_content": delta.extra_content})
            self._size += len(call.extra)
        self._size += len(arguments.encode())

    def _continued(self, delta: _CallDelta, name: str, arguments: str) -> _Call | None:
        """The call that a delta belongs to. Neither indexes nor ids can be trusted alone."""
        call = self._by_index.get(delta.index)
        if call and delta.id and call.id and delta.id != call.id:
            # A new id starts a new call, unless it has no name: some servers make up an id for every delta.
            call = self._by_id.get((delta.index, delta.id)) or (None if name else call)
        if call and name and call.name:
            renamed = name != call.name and not delta.id
            restarted = arguments.startswith("{") and (call.arguments != ["{}"] or name != call.name)
            if (renamed or restarted) and call.is_whole():
                return None
        return call

    def _count(self, usage: _Usage) -> None:
        prompt, details = usage.prompt_tokens or 0, usage.prompt_tokens_details or _PromptDetails()
        # Gemini and xAI count reasoning only in the total.
        output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt if prompt else 0)
        if prompt or output:
            self.usage = Usage(
                input_tokens=prompt,
                output_tokens=output,
                cache_read_tokens=details.cached_tokens or usage.prompt_cache_hit_tokens or 0,
                cache_write_tokens=details.cache_write_tokens or 0,
            )

    def _parts(self) -> list[Part]:
        reasoning: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            reasoning["reasoning_details"] = self._details
        parts = [Part(opaque=msgspec.json.encode(reasoning))] if reasoning else []
        if self._texts:
            parts.append(Part(text="".join(self._texts)))
        return parts + [
            Part(call=ToolCall(id=call.id, name=call.name, arguments="".join(call.arguments)), call_extra=call.extra)
            for call in self._calls
            if call.id or call.name or call.arguments
        ]
