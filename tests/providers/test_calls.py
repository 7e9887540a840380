import asyncio
import socket
import threading
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from coterie.internal.v1.journal_pb2 import STOP_DONE
from coterie.v1.runs_pb2 import Usage
from coterie_runner.providers import streaming
from coterie_runner.providers.interface import Fault, ModelError
from tests.providers.wire import DONE, KEY, Client, answer, calls_of, event, text_of
from tests.support.model_server import Answer, Call, Fail


async def failure(client):
    with pytest.raises(ModelError) as caught:
        await client.ask()
    return caught.value


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_an_answer_with_calls(client, server):
    server.key = KEY
    server.play(Answer("On it.", [Call("read", {"p": 1}, "a"), Call("read", {}, "b")], usage=(100, 9), cached=60))
    reply = await client.ask()
    assert (text_of(reply), calls_of(reply)) == ("On it.", [("a", "read", '{"p":1}'), ("b", "read", "{}")])
    assert (reply.provider, reply.model, reply.stop) == ("p", "m", STOP_DONE)
    assert reply.usage == Usage(input_tokens=100, output_tokens=9, cache_read_tokens=60)


async def test_a_trickle_arrives_whole(client, server):
    server.play(Answer("word " * 40, pace=0.01))
    assert text_of(await client.ask()) == "word " * 40


async def test_the_connection_is_reused(client, server):
    server.play("one", Fail(500), "three")
    await client.ask()
    await failure(client)
    await client.ask()
    assert len({request.peer_port for request in server.requests}) == 1


async def test_calls_do_not_queue_for_connections(client, server):
    hold = threading.Event()
    server.play(Answer("one two", hold=hold))
    calls = [asyncio.create_task(client.ask()) for _ in range(120)]
    await until(lambda: len(server.requests) == 120)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


async def test_text_is_shown_as_it_comes_and_cancelling_hangs_up(client, server):
    server.play(Answer("one two", hold=threading.Event(), hold_after=1))
    call = asyncio.create_task(client.ask())
    await until(lambda: server.requests and client.shown == ["one"])
    call.cancel()
    await asyncio.wait([call])
    await until(lambda: server.requests[0].aborted)
    assert call.cancelled()


@pytest.mark.parametrize("marker", [True, False])
async def test_a_body_that_never_closes(kind, serve, marker, monkeypatch):
    monkeypatch.setattr(streaming, "USAGE_SECONDS", 600 if marker else 0.1)
    body = answer(kind, "Hi")

    async def linger(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(body if marker else body.replace(DONE, b"").replace(event("message_stop"), b""))
        while True:
            await asyncio.sleep(0.02)
            await response.write(b": still here\n\n")

    async with Client(kind, await serve(linger)) as client, asyncio.timeout(30):
        assert text_of(await client.ask()) == "Hi"


@pytest.mark.parametrize("broken", [{"cut_after": 1}, {"error_after": 1}])
async def test_a_broken_answer_is_transient(kind, client, server, broken):
    server.play(Answer("one two", usage=(100, 2), **broken))
    error = await failure(client)
    assert (error.fault, len(server.requests)) == (Fault.TRANSIENT, 1)
    if kind == "anthropic":
        assert error.usage.input_tokens == 100


@pytest.mark.parametrize("sent", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ndata: {"])
async def test_a_dropped_connection_is_transient(kind, serve, sent):
    async def drop(request):
        await request.read()
        request.transport.write(sent)
        request.transport.close()
        return web.Response()

    async with Client(kind, await serve(drop)) as client:
        assert (await failure(client)).fault == Fault.TRANSIENT


async def test_nothing_listens(kind):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with Client(kind, f"http://127.0.0.1:{unused.getsockname()[1]}") as client:
            error = await failure(client)
    assert error.fault == Fault.TRANSIENT
    assert "127.0.0.1" in error.message


async def test_errors_are_sorted(client, server):
    cases = {
        Fault.TRANSIENT: [Fail(408), Fail(429, "Prompt is too long for this minute"), Fail(500), Fail(529)],
        Fault.PERMANENT: [Fail(400), Fail(401), Fail(404), Fail(429, code="insufficient_quota")],
        Fault.OVERFLOW: [
            Fail(413),
            Fail(400, "prompt is too long: 9 tokens > 8 maximum"),
            Fail(400, "input length and `max_tokens` exceed context limit"),
            Fail(400, "This model's maximum context length is 8 tokens"),
            Fail(400, "Your input exceeds the context window of this model"),
            Fail(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)"),
            Fail(500, "the request exceeds the available context size"),
        ],
    }
    for fault, fails in cases.items():
        for fail in fails:
            server.play(fail)
            error = await failure(client)
            assert (error.fault, error.message) == (fault, f"HTTP {fail.status}: {fail.message}")
    assert len(server.requests) == sum(map(len, cases.values()))


async def test_retry_after(client, server):
    for headers, seconds in [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": formatdate(time.time() + 3000, usegmt=True)}, pytest.approx(3000, abs=200)),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
    ]:
        server.play(Fail(429, headers=headers))
        assert (await failure(client)).retry_after == seconds


async def test_a_redirect_is_not_followed(client, server):
    server.play(Fail(307, headers={"Location": f"{server.url}/elsewhere"}))
    error = await failure(client)
    assert (error.fault, "redirects to" in error.message) == (Fault.PERMANENT, True)


async def test_an_error_is_one_short_line_without_the_key(client, server):
    server.play(Fail(401, f"Bad key:\n\x1b[31m{KEY} " * 100))
    message = (await failure(client)).message
    assert "sk-" not in message
    assert message.isprintable()
    assert len(message) <= 400


async def test_a_key_that_cannot_be_sent(kind, server):
    async with Client(kind, server.url, key=f"{KEY}\nmore") as client:
        error = await failure(client)
    assert (error.fault, KEY in error.message) == (Fault.PERMANENT, False)


@pytest.mark.parametrize("key", ["", KEY])
async def test_nothing_comes_from_the_environment(kind, server, monkeypatch, key):
    for vendor in ("OPENAI", "ANTHROPIC"):
        for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID", "PROFILE"):
            monkeypatch.setenv(f"{vendor}_{name}", "ambient")
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"{server.url}/ambient")
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "Authorization: Bearer ambient\nX-Team: ambient")
    async with Client(kind, server.url, key=key) as client:
        await client.ask()
    assert not [value for value in server.requests[0].headers.values() if "ambient" in value]
