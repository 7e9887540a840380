"""What a script may answer, and the bytes that each vendor would send for it."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

Json = dict[str, Any]
Signer = Callable[[str, Json], str]  # signs thinking, given the request that led to it
encode = msgspec.json.encode


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json | str  # a string goes out as it is, so it may be bad JSON
    id: str | None = None


@dataclass(frozen=True)
class Answer:
    """A model's reply.

    Deltas are the pieces of the text, then two pieces for each call's arguments. A `hold_after`, `cut_after` or
    `error_after` beyond the last one acts just after it. The input count in `usage` includes the `cached` tokens.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    stop: str | None = None
    deltas: int | None = None
    pace: float = 0.0
    usage: tuple[int, int] | None = None
    cached: int = 0
    hold: threading.Event | None = None
    hold_after: int = 0
    cut_after: int | None = None
    error_after: int | None = None


@dataclass(frozen=True)
class Fail:
    status: int
    message: str = "scripted failure"
    headers: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None  # OpenAI's `code`, Anthropic's error `type`
    param: str | None = None


@dataclass(frozen=True)
class Raw:
    chunks: Sequence[bytes]
    content_type: str = "text/event-stream"


@dataclass(frozen=True)
class Stream:
    """An answer as writes. A delta carries any frames that must come just before it."""

    head: bytes
    text: list[bytes]
    calls: list[bytes]
    tail: bytes
    error: bytes


def unique(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def parse_arguments(text: str) -> Json | str:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:
        return text


def _pieces(text: str, count: int | None = None) -> list[str]:
    if count is None:
        return re.findall(r"\s*\S+|\s+", text)
    count = min(count, len(text))
    return [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]


def _arguments(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else encode(call.arguments).decode()


def _tokens(answer: Answer, request_size: int) -> tuple[int, int]:
    written = len(answer.text) + len(answer.reasoning) + sum(len(_arguments(call)) for call in answer.calls)
    return answer.usage or (request_size // 4 + answer.cached, written // 4 + 1)


def _data(payload: Json) -> bytes:
    return b"data: " + encode(payload) + b"\n\n"


def _event(name: str, **fields: Any) -> bytes:
    return b"event: " + name.encode() + b"\n" + _data({"type": name, **fields})


class OpenAIFrames:
    def models(self, names: Sequence[str]) -> Json:
        data = [{"id": name, "object": "model", "created": 1700000000, "owned_by": "system"} for name in names]
        return {"object": "list", "data": data}

    def error(self, fail: Fail) -> Json:
        kind = "server_error" if fail.status >= 500 else "requests" if fail.status == 429 else "invalid_request_error"
        code = fail.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(fail.status)
        return {"error": {"message": fail.message, "type": kind, "param": fail.param, "code": code}}

    def bad_key(self, key: str | None) -> Fail:
        if key is None:
            return Fail(401, "You didn't provide an API key.")
        return Fail(401, f"Incorrect API key provided: {key[:8]}{'*' * (len(key) - 12)}{key[8:][-4:]}.")

    def overflow(self, tokens: int, limit: int) -> Fail:
        message = (
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages."
        )
        return Fail(400, message, code="context_length_exceeded", param="messages")

    def whole(self, answer: Answer, body: Json, size: int) -> Json:
        text = answer.text or (None if answer.calls else "")
        message: Json = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["tool_calls"] = [self._call(call, _arguments(call)) for call in answer.calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._stop(answer)}
        return {**self._envelope("chat.completion", body), "choices": [choice], "usage": self._usage(answer, size)}

    def stream(self, answer: Answer, body: Json, size: int) -> Stream:
        envelope = self._envelope("chat.completion.chunk", body)
        with_usage = (body.get("stream_options") or {}).get("include_usage")
        trailer = {"usage": None, "obfuscation": "q7Zr"} if with_usage else {"obfuscation": "q7Zr"}

        def chunk(stop: str | None = None, **delta: Any) -> bytes:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": stop}
            return _data({**envelope, "choices": [choice], **trailer})

        head = chunk(role="assistant", content=None if answer.calls and not answer.text else "", refusal=None)
        head += b"".join(chunk(reasoning_content=piece) for piece in _pieces(answer.reasoning))
        text = [chunk(content=piece) for piece in _pieces(answer.text, answer.deltas)]
        calls = []
        for index, call in enumerate(answer.calls):
            start = chunk(tool_calls=[{"index": index, **self._call(call, "")}])
            parts = [
                chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
                for piece in _pieces(_arguments(call), 2)
            ]
            calls += [start + b"".join(parts[:1]), *parts[1:]]
        usage = _data({**envelope, "choices": [], "usage": self._usage(answer, size)}) if with_usage else b""
        error = _data(self.error(Fail(500, "The server had an error while processing your request.")))
        return Stream(head, text, calls, chunk(self._stop(answer)) + usage + b"data: [DONE]\n\n", error)

    def _envelope(self, kind: str, body: Json) -> Json:
        return {
            "id": unique("chatcmpl-"),
            "object": kind,
            "created": int(time.time()),
            "model": body["model"],
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
        }

    def _call(self, call: Call, arguments: str) -> Json:
        call_id = unique("call_") if call.id is None else call.id
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _stop(self, answer: Answer) -> str:
        return answer.stop or ("tool_calls" if answer.calls else "stop")

    def _usage(self, answer: Answer, size: int) -> Json:
        read, written = _tokens(answer, size)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": answer.cached, "audio_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
        }


ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class AnthropicFrames:
    sign: Signer

    def models(self, names: Sequence[str]) -> Json:
        common = {"type": "model", "created_at": "2025-01-01T00:00:00Z", "lifecycle": "active"}
        data = [{"id": name, "display_name": name, **common} for name in names]
        first, last = (names[0], names[-1]) if names else (None, None)
        return {"data": data, "has_more": False, "first_id": first, "last_id": last}

    def error(self, fail: Fail) -> Json:
        usual = ANTHROPIC_ERRORS.get(fail.status, "api_error" if fail.status >= 500 else "invalid_request_error")
        error = {"type": fail.code or usual, "message": fail.message}
        return {"type": "error", "error": error, "request_id": unique("req_")}

    def bad_key(self, key: str | None) -> Fail:
        return Fail(401, "x-api-key header is required" if key is None else "invalid x-api-key")

    def overflow(self, tokens: int, limit: int) -> Fail:
        return Fail(400, f"prompt is too long: {tokens} tokens > {limit} maximum")

    def whole(self, answer: Answer, body: Json, size: int) -> Json:
        content: list[Json] = []
        if answer.reasoning:
            signature = self.sign(answer.reasoning, body)
            content.append({"type": "thinking", "thinking": answer.reasoning, "signature": signature})
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        for call in answer.calls:
            parsed = parse_arguments(_arguments(call))
            call_id = unique("toolu_") if call.id is None else call.id
            arguments = parsed if isinstance(parsed, dict) else {}
            content.append({"type": "tool_use", "id": call_id, "name": call.name, "input": arguments})
        read, written = _tokens(answer, size)
        return {
            "id": unique("msg_"),
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": answer.stop or ("tool_use" if answer.calls else "end_turn"),
            "stop_sequence": None,
            "usage": {
                "input_tokens": read - answer.cached,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": answer.cached,
                "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
                "output_tokens": written,
                "service_tier": "standard",
            },
        }

    def stream(self, answer: Answer, body: Json, size: int) -> Stream:
        whole = self.whole(answer, body, size)
        opening: Json = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
        head = _event("message_start", message=opening) + _event("ping")
        text: list[bytes] = []
        calls: list[bytes] = []
        arguments = map(_arguments, answer.calls)
        close = b""
        for index, block in enumerate(whole["content"]):
            if block["type"] == "thinking":
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(answer.reasoning)]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
                head += b"".join(self._block(close, index, {**block, "thinking": "", "signature": ""}, deltas))
            elif block["type"] == "text":
                deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(answer.text, answer.deltas)]
                text = self._block(close, index, {**block, "text": ""}, deltas)
            else:
                # A call's first delta is empty, and it is the only one when there are no arguments.
                raw = next(arguments)
                pieces = [""] if raw == "{}" else ["", *_pieces(raw, 2)]
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
                parts = self._block(close, index, {**block, "input": {}}, deltas)
                calls += [b"".join(parts[:2]), *parts[2:]]
            close = _event("content_block_stop", index=index)
        usage = {name: count for name, count in whole["usage"].items() if name.endswith("_tokens")}
        ending = _event(
            "message_delta", delta={"stop_reason": whole["stop_reason"], "stop_sequence": None}, usage=usage
        )
        error = _event("error", error={"type": "overloaded_error", "message": "Overloaded"})
        return Stream(head, text, calls, close + ending + _event("message_stop"), error)

    def _block(self, before: bytes, index: int, block: Json, deltas: list[Json]) -> list[bytes]:
        first, *rest = (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        return [before + _event("content_block_start", index=index, content_block=block) + first, *rest]
