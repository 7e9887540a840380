import asyncio
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie import vendors
from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_PAUSE, Message, Part
from coterie.v1.providers_pb2 import PROVIDER_KIND_OPENAI
from tests.providers.wire import HI, READ, Client, call, calls_of, chunk, result, said, text_of
from tests.support.model_server import Answer, Call, Msg, Raw

only_openai = pytest.mark.parametrize("kind", ["openai"])
only_anthropic = pytest.mark.parametrize("kind", ["anthropic"])

texts = st.sampled_from(["", " ", "\n\t", "\u00a0", "words "]) | st.text(max_size=8)
calls = st.builds(
    call,
    st.sampled_from(["", "a", "a", "functions.read:0", "x" * 90]) | texts,
    st.sampled_from(["read", "mcp.tool", "n" * 300]) | texts,
    st.sampled_from(['{"a":1}', '{"a":', "[1]", "null", '{"a":NaN}', '{"a":"\\ud800"}', "{}{}"]) | texts,
)
FOREIGN = {"openai": b'{"type":"redacted_thinking","data":"x"}', "anthropic": b'{"reasoning":"x"}'}


@st.composite
def histories(draw):
    messages = [Message(user=draw(texts))]
    for parts in draw(st.lists(texts | st.lists(texts | calls | st.sampled_from(list(FOREIGN.values())), max_size=4))):
        if isinstance(parts, str):
            messages.append(Message(user=parts))
            continue
        parts = [Part(opaque=part) if isinstance(part, bytes) else part for part in parts]
        stop = draw(st.sampled_from([STOP_DONE, STOP_PAUSE]))
        messages.append(said(*parts, provider=draw(st.sampled_from("pq")), stop=stop))
        messages += [result(id, draw(texts), draw(st.booleans())) for id, _, _ in calls_of(messages[-1].reply)]
    return messages


def test_any_history_is_accepted_and_loses_no_words(kind, server):
    with asyncio.Runner() as runner:
        client = Client(kind, server.url)

        @settings(derandomize=True, deadline=None, max_examples=150)
        @given(histories(), texts, texts, st.sampled_from([(), (READ,)]))
        def check(messages, prompt, instructions, tools):
            runner.run(client.ask(*messages, prompt=prompt, instructions=instructions, tools=tools))
            sent = server.requests[-1]
            words = "".join(message.text for message in sent.messages)
            for message in messages:
                texts = [message.user, message.result.text, *(part.text for part in message.reply.parts)]
                assert all(text.strip() in words for text in texts)
            roles = " ".join(message["role"] for message in sent.body["messages"])
            assert not re.search(r"(user|assistant|system) \1", roles)
            assert FOREIGN[kind].decode()[1:-1] not in json.dumps(sent.body, separators=(",", ":"))

        try:
            check()
        finally:
            runner.run(client.adapter.close())
    assert not server.rejected


async def test_a_conversation_arrives_as_it_was(client, server):
    await client.ask(HI, said("Looking.", " ", call("a", arguments='{"p":1}')), result("a"), instructions="In French.")
    sent = server.requests[0]
    assert (sent.system, sent.tools) == ("Be brief.\n\nIn French.", {"read": {"type": "object"}})
    assert sent.messages == [
        Msg("user", "Hi"),
        Msg("assistant", "Looking.", [Call("read", {"p": 1}, "a")]),
        Msg("tool", "done", [], "a"),
    ]


async def test_repaired_ids_stay_the_same_as_the_conversation_grows(client, server):
    exchange = said(call("no good"), call("no good")), result("no good", "one"), result("no good", "two")
    await client.ask(HI, *exchange)
    await client.ask(HI, *exchange, *exchange)
    before, after = (request.messages for request in server.requests)
    assert after[: len(before)] == before
    assert len({message.call_id for message in after if message.role == "tool"}) == 4


async def test_reasoning_goes_back_only_to_its_maker(kind, client, server):
    server.play(Answer("Looking.", [Call("read", {}, "a")], reasoning="a secret"), "ok")
    reply = await client.ask()
    assert text_of(reply) == "Looking."
    await client.ask(HI, Message(reply=reply), result("a"))
    for other_kind, name in ((kind, "q"), ("openai" if kind == "anthropic" else "anthropic", "p")):
        async with Client(other_kind, server.url, name=name) as other:
            await other.ask(HI, Message(reply=reply), result("a"))
    assert ["a secret" in json.dumps(request.body) for request in server.requests] == [False, True, False, False]
    assert not server.rejected


@only_anthropic
async def test_a_session_goes_on_after_an_edit_voids_its_thinking(client, server):
    server.bind_thinking = True
    server.play(Answer("Hello.", reasoning="hm"), "ok")
    messages = HI, Message(reply=await client.ask()), HI
    await client.ask(*messages)
    assert not server.rejected
    for _ in range(2):
        assert text_of(await client.ask(*messages, prompt="Be kind.")) == "ok"
    assert len(server.rejected) == 1
    assert "thinking-binding-controls" in server.requests[-1].headers["anthropic-beta"]


@only_anthropic
async def test_thinking_that_the_server_did_not_sign_is_left_out(client, server):
    thinking = Part(opaque=b'{"type":"thinking","thinking":"hm","signature":"from another server"}')
    await client.ask(HI, said(thinking, "Hello.", provider="p"), HI)
    assert server.requests[0].body["messages"][1]["content"] == [{"type": "text", "text": "Hello."}]


@only_anthropic
async def test_cache_markers_are_on_the_prompt_and_the_last_message(client, server):
    await client.ask(HI, said("Hello."), HI, instructions="In French.")
    body = server.requests[0].body
    blocks = body["system"] + [block for message in body["messages"] for block in message["content"]]
    assert ["cache_control" in block for block in blocks] == [True, False, False, False, True]


@only_anthropic
async def test_tools_that_were_taken_away_cannot_be_called(client, server):
    await client.ask(HI, said(call("a")), result("a"), tools=())
    assert (list(server.requests[0].tools), server.requests[0].body["tool_choice"]) == (["read"], {"type": "none"})


async def test_a_paused_reply_is_taken_up(kind, client, server):
    await client.ask(HI, said("So far ", provider="p", stop=STOP_PAUSE))
    last = Msg("assistant", "So far") if kind == "anthropic" else Msg("user", "Continue.")
    assert server.requests[0].messages[-1] == last


async def test_the_output_limit(kind, client, server):
    await client.ask()
    await client.ask(limit=7)
    default = 16384 if kind == "anthropic" else None
    assert [request.body.get("max_tokens") for request in server.requests] == [default, 7]
    assert vendors.output_limit_field(vendors.base_url(PROVIDER_KIND_OPENAI, "")) == "max_completion_tokens"


@only_openai
async def test_gemini_gets_its_signature_back_or_word_that_there_is_none(client, server):
    signed = {"google": {"thought_signature": "abc"}}
    frame = chunk("stop", tool_calls=[{"id": "a", "function": {"name": "read"}, "extra_content": signed}])
    server.play(Raw([frame]), "ok")
    reply = await client.ask()
    await client.ask(HI, Message(reply=reply), result("a"), said(call("b")), result("b"), model="gemini-3-pro")
    messages = server.requests[1].body["messages"]
    extras = [message["tool_calls"][0]["extra_content"] for message in messages if "tool_calls" in message]
    assert extras == [signed, {"google": {"thought_signature": "skip_thought_signature_validator"}}]


@only_openai
async def test_mistrals_ids_order_and_thinking(client, server):
    content = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "Hello."}]
    server.play(Raw([chunk("stop", content=content)]), "ok")
    reply = await client.ask()
    await client.ask(HI, Message(reply=reply), HI, said(call("call_1")), result("call_1"), HI, model="Devstral-Small")
    messages = server.requests[1].body["messages"]
    assert messages[2]["content"] == content
    assert [message["role"] for message in messages[-3:]] == ["tool", "assistant", "user"]
    assert re.fullmatch(r"[a-zA-Z0-9]{9}", messages[-3]["tool_call_id"])
