"""Anthropic's Messages format."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import anthropic
import httpx2
import msgspec

from coterie import vendors
from coterie.internal.v1.journal_pb2 import Reply
from coterie.v1.providers_pb2 import PROVIDER_KIND_ANTHROPIC
from coterie_runner.providers import history
from coterie_runner.providers.anthropic_stream import AnthropicDecoder
from coterie_runner.providers.interface import ModelError, Request
from coterie_runner.providers.streaming import Caller

DEFAULT_MAX_TOKENS = 16384

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CACHE = {"type": "ephemeral"}
_BINDING_BETA = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
_THINKING_REFUSED = re.compile(r"HTTP 400: .*(in `(redacted_)?thinking` block|block_binding)")


class _Thinking(Enum):
    """What becomes of the thinking in the history.

    Newer models sign each block together with all that came before it, so a compaction, an edited persona or a new
    tool voids it. They can be asked to drop such blocks, but older models refuse that request.
    """

    SEND = auto()
    DROP_STALE = auto()
    LEAVE_OUT = auto()


class AnthropicAdapter:
    def __init__(self, name: str, base_url: str, key: str) -> None:
        self._name = name
        self._client = vendors.anthropic_client(base_url, key)
        self._caller = Caller(name, key, anthropic.AnthropicError)
        self._url = f"{vendors.base_url(PROVIDER_KIND_ANTHROPIC, base_url)}/v1/messages"
        self._binding_models: set[str] = set()

    async def stream(
        self, model: str, request: Request, max_output_tokens: int | None, on_text: Callable[[str], None]
    ) -> Reply:
        thinking = _Thinking.DROP_STALE if model in self._binding_models else _Thinking.SEND
        while True:
            post = self._client.post(
                self._url,
                cast_to=httpx2.Response,
                content=_encode(self._name, model, request, max_output_tokens, thinking),
                options={"headers": _BINDING_BETA} if thinking is _Thinking.DROP_STALE else {},
                stream=True,
            )
            try:
                reply = await self._caller.call(model, post, AnthropicDecoder(), on_text)
            except ModelError as error:
                # Refused before any output. Left at that, the session could never go on.
                if thinking is _Thinking.LEAVE_OUT or not _THINKING_REFUSED.match(error.message):
                    raise
                stale = thinking is _Thinking.SEND and "different conversation" in error.message
                thinking = _Thinking.DROP_STALE if stale else _Thinking.LEAVE_OUT
                continue
            if thinking is _Thinking.DROP_STALE:
                self._binding_models.add(model)
            return reply

    async def close(self) -> None:
        await self._client.close()


def _encode(provider: str, model: str, request: Request, max_output_tokens: int | None, thinking: _Thinking) -> bytes:
    def takes(block: history.Fields) -> bool:
        return "type" in block and not (thinking is _Thinking.LEAVE_OUT and history.is_thinking(block))

    turns = history.turns(request.messages, history.Target(provider, _CALL_ID, takes, resumes=True))
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": max_output_tokens or DEFAULT_MAX_TOKENS,
        "messages": _messages(turns),
        "stream": True,
    }
    # The marker comes before the instructions, so that all of an agent's sessions share the cached prompt.
    system = [{"type": "text", "text": request.prompt, "cache_control": _CACHE}] if request.prompt.strip() else []
    if request.instructions.strip():
        system.append({"type": "text", "text": request.instructions})
    if system:
        body["system"] = system
    if request.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": msgspec.Raw(tool.schema)}
            for tool in request.tools
        ]
    elif used := {call.name for turn in turns if isinstance(turn, history.Step) for call in turn.calls}:
        # A history with calls may be refused when the request defines no tools.
        body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in sorted(used)]
        body["tool_choice"] = {"type": "none"}
    if thinking is _Thinking.DROP_STALE:
        body["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return msgspec.json.encode(body)


def _messages(turns: list[history.Said | history.Step]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []

    def add(role: str, blocks: list[dict[str, Any]]) -> None:
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})

    for turn in turns:
        if isinstance(turn, history.Said):
            # msgspec writes bytes as base64.
            sources = ({"type": "base64", "media_type": image.media_type, "data": image.data} for image in turn.images)
            add(
                "user",
                [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": turn.text}],
            )
            continue
        blocks = [_block(part) for part in turn.parts]
        if turn.resumable and isinstance(text := turn.parts[-1], str):
            blocks[-1]["text"] = text.rstrip()  # A request may not end in the model's white space.
        add("assistant", blocks)
        if turn.calls:
            add("user", [_result(call) for call in turn.calls])
    messages[-1]["content"][-1]["cache_control"] = _CACHE
    return messages


def _block(part: str | history.Call | history.Fields) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, history.Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": msgspec.Raw(part.arguments)}
    return part


def _result(call: history.Call) -> dict[str, Any]:
    return {"type": "tool_result", "tool_use_id": call.id, "content": call.result, "is_error": call.is_error}
