import asyncio
import socket

import pytest
from aiohttp import web

from coterie.errors import Code, CoterieError
from coterie.v1.providers_pb2 import ProviderKind
from coterie_registry import key_check
from tests.providers.wire import KEY, base_url


async def check(kind, address, key=KEY, model="m"):
    return await key_check.check_provider(ProviderKind.Value(f"PROVIDER_KIND_{kind.upper()}"), address, key, model)


async def refusal(*arguments, **options):
    with pytest.raises(CoterieError) as caught:
        await check(*arguments, **options)
    assert caught.value.code == Code.INVALID_ARGUMENT
    assert KEY not in caught.value.message
    return caught.value.message


async def test_listed_and_unlisted_models(kind, server):
    server.key, server.models = KEY, ["llama3:latest", "models/gemini-pro"]
    address = base_url(kind, server.url)
    assert await check(kind, address, model="llama3") == await check(kind, address, model="gemini-pro") == []
    [note] = await check(kind, address, model="gemini-pr")
    assert "did you mean gemini-pro?" in note
    assert not server.requests


async def test_bad_keys(kind, server):
    server.key = "another"
    address = base_url(kind, server.url)
    assert "refused the key" in await refusal(kind, address)
    assert "needs a key" in await refusal(kind, address, key="")
    assert "line break" in await refusal(kind, address, key=f"{KEY}\n")


@pytest.mark.parametrize(
    ("kind", "path"), [("openai", ""), ("openai", "/v1/v1"), ("openai", "/v1/chat/completions"), ("anthropic", "/v1")]
)
async def test_a_wrong_path_is_corrected(kind, server, path):
    assert f"try the base URL {base_url(kind, server.url)} (" in await refusal(kind, server.url + path)


@pytest.mark.parametrize("address", ["localhost:11434", "http://", "http://127.0.0.1:port", "http://[::1"])
async def test_not_an_address(address):
    assert "not an HTTP address" in await refusal("openai", address)


async def test_nothing_answers(kind, serve, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "nothing answers" in await refusal(kind, f"http://127.0.0.1:{unused.getsockname()[1]}")

    async def hang(request):
        await asyncio.Event().wait()

    monkeypatch.setattr(key_check, "TIMEOUT_SECONDS", 0.1)
    assert "nothing answers" in await refusal(kind, await serve(hang))


@pytest.mark.parametrize("listing", [403, 404, 500])
async def test_a_server_with_no_list_is_asked_for_an_answer(kind, serve, listing):
    trials = iter([(200, "data: {}"), (404, "no model qwen"), (401, f"bad key {KEY}")])

    async def handle(request):
        status, text = (listing, "") if request.method == "GET" else next(trials)
        return web.Response(status=status, text=text)

    address = await serve(handle)
    assert await check(kind, address) == []
    assert "no model qwen" in (await check(kind, address, model="qwen"))[0]
    assert "refused the key" in await refusal(kind, address)


async def test_a_web_site_is_refused(kind, serve):
    async def page(request):
        return web.Response(text="<html><title>Chat</title></html>", content_type="text/html")

    assert "a web page (Chat)" in await refusal(kind, await serve(page))
