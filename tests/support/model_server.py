"""A scripted model server on loopback that speaks OpenAI's and Anthropic's wire formats.

with ModelServer() as server:
    server.play(Answer(calls=[Call("files_read", {"path": "plan.md"})]), "All done.")
    ...  # Anthropic's base URL is server.url, OpenAI's is server.url + "/v1"
    assert not server.rejected and not server.errors
"""

import asyncio
import inspect
import itertools
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import msgspec
import uvloop
from aiohttp import web

from tests.support.model_frames import (
    Answer,
    AnthropicFrames,
    Call,
    Fail,
    Json,
    OpenAIFrames,
    Raw,
    Stream,
    encode,
    parse_arguments,
)
from tests.support.model_rules import Rejected, as_blocks, check_anthropic, check_openai, sign

__all__ = ["Answer", "Call", "Fail", "ModelServer", "Msg", "Raw", "Request"]

Reply = Answer | Fail | Raw | str
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Msg:
    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    is_error: bool = False  # OpenAI's format has no such flag


@dataclass(eq=False)
class Request:
    """An accepted request, with views of it that are the same for both vendors."""

    kind: str
    body: Json
    headers: Mapping[str, str] = field(repr=False)
    key: str | None
    time: float
    peer_port: int
    finished: bool = False
    aborted: bool = False

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def system(self) -> str:
        parts = [message["content"] for message in self.body["messages"] if message["role"] in SYSTEM_ROLES]
        return "\n\n".join(_text(part, "\n\n") for part in parts or [self.body.get("system")])

    @property
    def tools(self) -> dict[str, Json]:
        tools = self.body.get("tools") or ()
        if self.kind == "anthropic":
            return {tool["name"]: tool["input_schema"] for tool in tools}
        return {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}

    @cached_property
    def messages(self) -> list[Msg]:
        read = _from_anthropic if self.kind == "anthropic" else _from_openai
        return [msg for message in self.body["messages"] for msg in read(message)]

    @property
    def last_user(self) -> str:
        return next((msg.text for msg in reversed(self.messages) if msg.role == "user"), "")

    @property
    def results(self) -> list[Msg]:
        recent = itertools.takewhile(lambda msg: msg.role != "user", reversed(self.messages))
        return [msg for msg in recent if msg.role == "tool"][::-1]


def _text(content: Any, separator: str = "") -> str:
    return separator.join(block["text"] for block in as_blocks(content) if block["type"] == "text")


def _from_openai(message: Json) -> Iterator[Msg]:
    if message["role"] not in SYSTEM_ROLES:
        calls = [
            Call(call["function"]["name"], parse_arguments(call["function"]["arguments"]), call["id"])
            for call in message.get("tool_calls") or ()
        ]
        yield Msg(message["role"], _text(message.get("content")), calls, message.get("tool_call_id"))


def _from_anthropic(message: Json) -> Iterator[Msg]:
    blocks = as_blocks(message["content"])
    if message["role"] == "assistant":
        calls = [Call(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"]
        yield Msg("assistant", _text(blocks), calls)
        return
    for block in blocks:
        if block["type"] == "text":
            yield Msg("user", block["text"])
        elif block["type"] == "tool_result":
            yield Msg("tool", _text(block.get("content")), [], block["tool_use_id"], bool(block.get("is_error")))


class ModelServer:
    """Serves on a thread of its own, so synchronous and asynchronous tests can both use it."""

    url: str

    def __init__(self, key: str | None = None) -> None:
        self._first_key = key
        self._secret = secrets.token_bytes(16)
        self._frames: dict[str, OpenAIFrames | AnthropicFrames] = {
            "openai": OpenAIFrames(),
            "anthropic": AnthropicFrames(partial(sign, self._secret)),
        }
        self._holds: dict[threading.Event, asyncio.Task[None]] = {}
        self.reset()

    def reset(self) -> None:
        self.key = self._first_key
        self.models = ["m"]
        self.script: Callable[[Request], Reply | Awaitable[Reply]] = lambda request: "ok"
        self.record = True
        # Anthropic's newer models refuse thinking once the system prompt, tools or messages before it have changed.
        self.bind_thinking = False
        self.context_limit: int | None = None
        self.overflows = 0
        self.requests: list[Request] = []
        self.rejected: list[str] = []
        self.errors: list[BaseException] = []

    def play(self, *replies: Reply) -> None:
        """Answer with these in order, and with the last one from then on."""
        queue = itertools.chain(replies, itertools.repeat(replies[-1]))
        self.script = lambda request: next(queue)

    def start(self) -> Self:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="model-server", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def stop(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _listen(self) -> None:
        app = web.Application(client_max_size=256 << 20)
        app.router.add_post("/v1/chat/completions", partial(self._complete, "openai"))
        app.router.add_post("/v1/messages", partial(self._complete, "anthropic"))
        app.router.add_get("/v1/models", self._list_models)
        # Cancellation is how a handler that is holding learns that its client has gone.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _close(self) -> None:
        await self._runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _failure(self, kind: str, fail: Fail) -> web.Response:
        return _json(self._frames[kind].error(fail), fail.status, fail.headers)

    def _check_key(self, kind: str, http: web.Request) -> Fail | None:
        key = _key(kind, http)
        return None if self.key in (None, key) else self._frames[kind].bad_key(key)

    async def _list_models(self, http: web.Request) -> web.Response:
        kind = "anthropic" if "anthropic-version" in http.headers else "openai"
        fail = self._check_key(kind, http)
        return self._failure(kind, fail) if fail else _json(self._frames[kind].models(self.models))

    def _admit(self, kind: str, http: web.Request, raw: bytes) -> Request | Fail:
        try:
            body = _decode(raw)
            if kind == "openai":
                check_openai(body)
            elif "anthropic-version" in http.headers:
                check_anthropic(body, self._secret, self.bind_thinking)
            else:
                raise Rejected("anthropic-version: header is required")
        except Rejected as refusal:
            self.rejected.append(str(refusal))
            return Fail(400, str(refusal), code=refusal.code, param=refusal.param)
        if self.context_limit is not None and len(raw) > self.context_limit:
            self.overflows += 1
            return self._frames[kind].overflow(len(raw) // 4 + 1, self.context_limit // 4)
        port = http.get_extra_info("peername", ("", 0))[1]
        return Request(kind, body, http.headers, _key(kind, http), time.monotonic(), port)

    async def _complete(self, kind: str, http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        request = self._check_key(kind, http) or self._admit(kind, http, raw)
        if isinstance(request, Fail):
            return self._failure(kind, request)
        if self.record:
            self.requests.append(request)
        try:
            response = await self._respond(http, request, await self._run_script(request), len(raw))
            # Set before the last bytes go, so a client that has read them never sees False.
            request.finished = True
            return response
        except ConnectionError:
            return web.Response(status=499)
        finally:
            request.aborted = not request.finished

    async def _run_script(self, request: Request) -> Answer | Fail | Raw:
        try:
            reply = self.script(request)
            reply = await reply if inspect.isawaitable(reply) else reply
            if not isinstance(reply, Reply):
                raise TypeError(f"a script must return an Answer, Fail, Raw or str, not {reply!r}")
        except Exception as error:
            self.errors.append(error)
            return Fail(500, f"the script raised {error!r}")
        return Answer(reply) if isinstance(reply, str) else reply

    async def _respond(
        self, http: web.Request, request: Request, reply: Answer | Fail | Raw, size: int
    ) -> web.StreamResponse:
        frames = self._frames[request.kind]
        if isinstance(reply, Fail):
            return self._failure(request.kind, reply)
        if isinstance(reply, Raw):
            response = await _open(http, reply.content_type)
            for chunk in reply.chunks:
                await asyncio.sleep(0)
                await response.write(chunk)
            return response
        if not request.body.get("stream"):
            await self._wait(reply.hold)
            return _json(frames.whole(reply, request.body, size))
        response = await _open(http, "text/event-stream; charset=utf-8")
        ending = await self._write_deltas(response, reply, frames.stream(reply, request.body, size))
        # Clients stop reading at the last frame, without waiting for the end of the body.
        request.finished = True
        await response.write_eof(ending)
        return response

    async def _write_deltas(self, response: web.StreamResponse, answer: Answer, stream: Stream) -> bytes:
        """Write up to where the answer ends or breaks, and return its last bytes."""
        count, ending = None, stream.tail
        if answer.cut_after is not None:
            count, ending = answer.cut_after, b""
        elif answer.error_after is not None:
            count, ending = answer.error_after, stream.error
        writes = [stream.head, *(stream.text + stream.calls)[:count]]
        hold_at = min(answer.hold_after, len(stream.text), len(writes) - 1)
        for sent, frame in enumerate(writes):
            if answer.pace and sent > 1:
                await asyncio.sleep(answer.pace)
            await response.write(frame)
            if sent == hold_at:
                await self._wait(answer.hold)
        return ending

    async def _wait(self, hold: threading.Event | None) -> None:
        if hold is None or hold.is_set():
            return
        # One poller an event, however many streams wait for it.
        if hold not in self._holds:
            self._holds[hold] = asyncio.create_task(self._poll(hold))
        await asyncio.shield(self._holds[hold])

    async def _poll(self, hold: threading.Event) -> None:
        while not hold.is_set():
            await asyncio.sleep(0.005)
        del self._holds[hold]


def _key(kind: str, http: web.Request) -> str | None:
    if kind == "anthropic" and "x-api-key" in http.headers:
        return http.headers["x-api-key"] or None
    return http.headers.get("authorization", "").partition(" ")[2] or None


def _decode(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Rejected(f"The request body is not valid JSON: {error}") from None


def _json(payload: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(payload), status=status, headers=headers, content_type="application/json")


async def _open(http: web.Request, content_type: str) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
    await response.prepare(http)
    return response
