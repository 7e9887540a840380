"""The OpenAI-compatible endpoints. A model is an agent, and a request is a run."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web
from msgspec.json import encode

from coterie import access, connect
from coterie.access import Action
from coterie.directory import Directory
from coterie.errors import CoterieError, invalid
from coterie.rpc.calling import token_of
from coterie.rpc.routing import HostRouter, finished
from coterie.rpc.serving import Caller
from coterie.v1.agents_pb2 import Agent
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, Run, Update
from coterie_gateway import chat_requests
from coterie_gateway.bridge import error_headers, read_body
from coterie_gateway.heartbeat import Heartbeat

Updates = AsyncGenerator[Update, None]

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def _error_body(message: str, code: str, status: int = 500) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


def _refusal(error: CoterieError, headers: dict[str, str] | None = None) -> web.Response:
    status = connect.HTTP_STATUS[error.code]
    return _json(_error_body(error.message, error.code, status), status, error_headers(error) | (headers or {}))


def _run_headers(run: Run) -> dict[str, str]:
    # The run is recorded and has had its retries. A client that repeated the request would start another.
    return {"X-Coterie-Run": run.id, "X-Coterie-Session": run.session, "X-Should-Retry": "false"}


def _failure(run: Run) -> dict[str, Any]:
    return _error_body(
        f"the run {run.id} did not finish: {run.error}", "insufficient_quota" if run.over_budget else "run_failed"
    )


def _usage(run: Run) -> dict[str, Any]:
    usage = run.tree_usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
    }


def _head(run: Run, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{run.id}", "object": kind, "created": run.created_at.seconds, "model": run.agent}


def _finish_reason(run: Run) -> str:
    return "length" if run.truncated else "stop"


def _whole_answer(run: Run) -> web.Response:
    if run.status != RUN_STATUS_COMPLETED:
        return _json(_failure(run), 429 if run.over_budget else 502, _run_headers(run))
    message = {"role": "assistant", "content": run.output, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(run)}
    return _json({**_head(run, "chat.completion"), "choices": [choice], "usage": _usage(run)}, 200, _run_headers(run))


def _frame(body: object) -> bytes:
    return b"data: %b\n\n" % encode(body)


class _Frames:
    """Turns a run's updates into server-sent events."""

    def __init__(self, run: Run, with_usage: bool) -> None:
        self._run = run
        self._head = _head(run, "chat.completion.chunk")
        self._with_usage = with_usage
        self._separator = ""
        self.done = False

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return _frame({**self._head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def of(self, update: Update) -> bytes:
        frames = b""
        for event in update.events:
            match event.WhichOneof("kind"):
                case "accepted":
                    frames += self._chunk({"role": "assistant", "content": ""})
                case "text":
                    frames += self._chunk({"content": self._separator + event.text})
                    self._separator = ""
                case "message_end":
                    self._separator = "\n\n"
                case "discard":
                    return frames + self.broken(
                        "the answer broke off after some of it was sent, and is being tried again"
                    )
                case "finished":
                    return frames + self._last(event.finished)
        return frames

    def broken(self, why: str) -> bytes:
        self.done = True
        return _frame(_error_body(f"{why}; `coterie runs wait {self._run.id}` gives the run's result", "interrupted"))

    def _last(self, run: Run) -> bytes:
        self.done = True
        if run.status != RUN_STATUS_COMPLETED:
            return _frame(_failure(run))
        usage = _frame({**self._head, "choices": [], "usage": _usage(run)}) if self._with_usage else b""
        return self._chunk({}, _finish_reason(run)) + usage + b"data: [DONE]\n\n"


def _header(request: web.Request, name: str) -> str:
    value = request.headers.get(name, "").strip()
    if not value.isascii():
        raise invalid(f"the header {name} must be ASCII")
    return value


class Completions:
    def __init__(self, directory: Directory, router: HostRouter, heartbeat: Heartbeat) -> None:
        self._directory = directory
        self._router = router
        self._heartbeat = heartbeat

    def _caller(self, request: web.Request) -> Caller:
        token = token_of(request.headers.get("Authorization", ""))
        return Caller(self._directory.authenticate(token), token)

    async def models(self, request: web.Request) -> web.Response:
        def model(agent: Agent) -> dict[str, Any]:
            return {
                "id": agent.spec.name,
                "object": "model",
                "created": agent.updated_at.seconds,
                "owned_by": "coterie",
            }

        try:
            user = self._caller(request).user
            if name := request.match_info.get("name"):
                return _json(model(access.agent_for(self._directory, user, name, Action.CHAT)))
        except CoterieError as error:
            return _refusal(error)
        agents = (
            agent for _, agent in sorted(self._directory.agents.items()) if access.decide(user, agent, Action.CHAT)
        )
        return _json({"object": "list", "data": list(map(model, agents))})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        headers = None
        try:
            caller = self._caller(request)
            chat = chat_requests.parse(await read_body(request))
            start = chat_requests.start_of(
                chat, _header(request, "X-Coterie-Session"), _header(request, "Idempotency-Key")
            )
            async with aclosing(self._router.start(start, caller)) as updates:
                update = await anext(updates)
                headers = _run_headers(update.events[0].accepted)
                failed = finished(update) and update.events[-1].finished.status != RUN_STATUS_COMPLETED
                if chat.stream and not failed:
                    with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
                    return await self._stream(request, update, updates, with_usage)
                while not finished(update):
                    update = await anext(updates)
                return _whole_answer(update.events[-1].finished)
        except CoterieError as error:
            return _refusal(error, headers)

    async def _stream(
        self, request: web.Request, first: Update, updates: Updates, with_usage: bool
    ) -> web.StreamResponse:
        run = first.events[0].accepted
        frames = _Frames(run, with_usage)
        response = web.StreamResponse(headers=_STREAM_HEADERS | _run_headers(run))
        data = frames.of(first)
        # If the client has left, the run goes on without its watcher.
        with suppress(ConnectionError):
            await response.prepare(request)
            with self._heartbeat.on(response, b": keep-alive\n\n"):
                while not frames.done:
                    await response.write(data)
                    try:
                        data = frames.of(await anext(updates))
                    except CoterieError as error:
                        data = frames.broken(error.message)
            await response.write_eof(data)
        return response
