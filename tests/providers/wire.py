"""Shorthand for conversations, frames and calls."""

import json

from coterie.internal.v1.journal_pb2 import Message, Part, Reply
from coterie.v1.runs_pb2 import ToolCall, ToolResult
from coterie_runner.providers.anthropic_messages import AnthropicAdapter
from coterie_runner.providers.anthropic_stream import AnthropicDecoder
from coterie_runner.providers.interface import Request, ToolOffer
from coterie_runner.providers.openai_chat import OpenAIAdapter
from coterie_runner.providers.openai_stream import OpenAIDecoder

KEY = "sk-test-0123456789"
READ = ToolOffer("read", "Reads a file.", b'{"type":"object"}')
HI = Message(user="Hi")
DONE = b"data: [DONE]\n\n"


def base_url(kind, root):
    return f"{root}/v1" if kind == "openai" else root


class Client:
    def __init__(self, kind, root, key=KEY, name="p"):
        self.adapter = (OpenAIAdapter if kind == "openai" else AnthropicAdapter)(name, base_url(kind, root), key)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.adapter.close()

    async def ask(self, *messages, prompt="Be brief.", instructions="", tools=(READ,), model="m", limit=None):
        self.shown = []
        request = Request(prompt, instructions, messages or [HI], tools)
        reply = await self.adapter.stream(model, request, limit, self.shown.append)
        assert "".join(self.shown) == text_of(reply)
        return reply


def decode(kind, *reads):
    decoder = OpenAIDecoder() if kind == "openai" else AnthropicDecoder()
    shown = "".join(map(decoder.feed, reads)) + decoder.finish()
    reply = decoder.reply()
    assert shown == text_of(reply)
    return reply


def text_of(reply):
    return "".join(part.text for part in reply.parts)


def calls_of(reply):
    return [(part.call.id, part.call.name, part.call.arguments) for part in reply.parts if part.HasField("call")]


def said(*parts, **fields):
    return Message(reply=Reply(parts=[Part(text=part) if isinstance(part, str) else part for part in parts], **fields))


def call(id, name="read", arguments="{}", extra=b""):
    return Part(call=ToolCall(id=id, name=name, arguments=arguments), call_extra=extra)


def result(id, text="done", is_error=False):
    return Message(result=ToolResult(call_id=id, text=text, is_error=is_error))


def data(value):
    return b"data: " + json.dumps(value, ensure_ascii=False).encode() + b"\n\n"


def chunk(finish=None, **delta):
    return data({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def event(type, **fields):
    return f"event: {type}\n".encode() + data({"type": type, **fields})


def block(index, start, *deltas):
    frames = [event("content_block_delta", index=index, delta=delta) for delta in deltas]
    opening = event("content_block_start", index=index, content_block=start)
    return opening + b"".join(frames) + event("content_block_stop", index=index)


def stop(reason, **usage):
    return event("message_delta", delta={"stop_reason": reason}, usage=usage) + event("message_stop")


def answer(kind, *pieces, reason=None):
    """A clean stream of text."""
    if kind == "openai":
        return b"".join(chunk(content=piece) for piece in pieces) + chunk(reason or "stop") + DONE
    deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    return block(0, {"type": "text", "text": ""}, *deltas) + stop(reason or "end_turn")
