"""OpenAI's Chat Completions format, which most local servers and many other vendors speak too."""

import base64
import re
from collections.abc import Callable
from typing import Any

import httpx2
import msgspec
import openai

from coterie import vendors
from coterie.internal.v1.journal_pb2 import Reply
from coterie.v1.providers_pb2 import PROVIDER_KIND_OPENAI
from coterie_runner.providers import history
from coterie_runner.providers.interface import Request, ToolOffer
from coterie_runner.providers.openai_stream import OpenAIDecoder
from coterie_runner.providers.streaming import Caller

_CALL_ID = re.compile(r"[!-~]{1,40}")
# Mistral's rules are in its chat template, so they follow its models (Devstral, Mixtral...) to every server.
_MISTRAL = re.compile(r"[sx]tral", re.IGNORECASE)
_MISTRAL_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")
# Gemini refuses a call that it did not sign. Google gives this value for calls that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIAdapter:
    def __init__(self, name: str, base_url: str, key: str) -> None:
        self._name = name
        self._client = vendors.openai_client(base_url, key)
        self._caller = Caller(name, key, openai.OpenAIError)
        self._address = vendors.base_url(PROVIDER_KIND_OPENAI, base_url)
        self._url = f"{self._address}/chat/completions"  # Whole, so that the SDK parses it only once a call.

    async def stream(
        self, model: str, request: Request, max_output_tokens: int | None, on_text: Callable[[str], None]
    ) -> Reply:
        body = _encode(self._name, self._address, model, request, max_output_tokens)
        post = self._client.post(self._url, cast_to=httpx2.Response, content=body, stream=True)
        return await self._caller.call(model, post, OpenAIDecoder(), on_text)

    async def close(self) -> None:
        await self._client.close()


def _encode(provider: str, address: str, model: str, request: Request, max_output_tokens: int | None) -> bytes:
    body: dict[str, Any] = {
        "model": model,
        "messages": _messages(provider, model, request),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if max_output_tokens is not None:
        body[vendors.output_limit_field(address)] = max_output_tokens
    return msgspec.json.encode(body)


def _tool(tool: ToolOffer) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": msgspec.Raw(tool.schema)}
    return {"type": "function", "function": function}


def _messages(provider: str, model: str, request: Request) -> list[dict[str, Any]]:
    mistral, gemini = _MISTRAL.search(model), "gemini" in model
    target = history.Target(provider, _MISTRAL_CALL_ID if mistral else _CALL_ID, lambda block: "type" not in block)
    # Many chat templates take only one system message.
    system = "\n\n".join(text for text in (request.prompt, request.instructions) if text.strip())
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in history.turns(request.messages, target):
        if isinstance(turn, history.Said):
            if mistral and messages and messages[-1]["role"] == "tool":  # It lets no user follow a tool.
                messages.append({"role": "assistant", "content": "(interrupted)"})
            messages.append({"role": "user", "content": _with_images(turn) if turn.images else turn.text})
            continue
        message = _assistant(turn)
        messages.append(message)
        if turn.calls:
            message["tool_calls"] = [_call(call) for call in turn.calls]
            if gemini:
                message["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
            messages += [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in turn.calls]
    return messages


def _with_images(said: history.Said) -> list[dict[str, Any]]:
    urls = (f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}" for image in said.images)
    return [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": said.text}]


def _assistant(step: history.Step) -> dict[str, Any]:
    # Not null beside calls: some chat templates join the content to other strings.
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for part in step.parts:
        if isinstance(part, str):
            message["content"] += part
        elif isinstance(part, dict):
            message = part | message
    if "thinking" in message:  # Mistral takes it back as it sent it, inside the content.
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": message.pop("thinking")}]}
        text = message["content"]
        message["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
    return message


def _call(call: history.Call) -> dict[str, Any]:
    fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return call.extra | fields if call.extra else fields
