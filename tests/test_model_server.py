"""The scripted model server, as the vendors' own SDKs see it."""

import asyncio
import json
import threading
import time
import typing

import anthropic
import httpx2
import openai
import pytest

from tests.support.model_rules import ANTHROPIC_FIELDS
from tests.support.model_server import Answer, Call, Fail, ModelServer, Msg, Raw

HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {}}
MARK = {"cache_control": {"type": "ephemeral"}}
FULL = Answer("Look at é", [Call("read", {"path": "a"}), Call("now", {}, "c2")], "hm, so", usage=(30, 7), cached=10)


class OpenAI:
    kind, sdk = "openai", openai

    def __init__(self, server):
        self.client = openai.OpenAI(base_url=server.url + "/v1", api_key="sk-the-right-key", max_retries=0)

    def ask(self, **body):
        return self.client.chat.completions.create(model="m", messages=[HI], extra_body=body)

    def stream(self, **body):
        return self.client.chat.completions.create(model="m", messages=[HI], stream=True, **body)

    def texts(self, stream):
        return (chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content)

    def stops(self, stream):
        return [chunk.choices[0].finish_reason for chunk in stream if chunk.choices[0].finish_reason]


class Anthropic:
    kind, sdk = "anthropic", anthropic

    def __init__(self, server):
        self.client = anthropic.Anthropic(base_url=server.url, api_key="sk-the-right-key", max_retries=0)

    def ask(self, **body):
        return self.client.messages.create(model="m", max_tokens=9, messages=[HI], extra_body=body)

    def stream(self):
        return self.client.messages.create(model="m", max_tokens=9, messages=[HI], stream=True)

    def texts(self, stream):
        return (event.delta.text for event in stream if event.type == "content_block_delta")

    def stops(self, stream):
        return [event.delta.stop_reason for event in stream if event.type == "message_delta"]


@pytest.fixture(scope="module")
def running():
    with ModelServer() as server:
        gpt, claude = OpenAI(server), Anthropic(server)
        with gpt.client, claude.client:
            yield server, gpt, claude


@pytest.fixture
def server(running):
    running[0].reset()
    return running[0]


@pytest.fixture
def gpt(running, server):
    return running[1]


@pytest.fixture
def claude(running, server):
    return running[2]


@pytest.fixture(params=["gpt", "claude"])
def vendor(request):
    return request.getfixturevalue(request.param)


def strictly(parsed):
    """The SDKs build their objects without validating them."""
    return type(parsed).model_validate(parsed.to_dict())


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def use(call_id="a", **more):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {}, **more}


def result(call_id="a", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": "found", **more}


def tool(name="read", **more):
    return {"name": name, "input_schema": SCHEMA, **more}


def calls(*ids, name="read", arguments="{}"):
    made = [{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}} for call_id in ids]
    return {"role": "assistant", "content": None, "tool_calls": made}


def reply(call_id="a"):
    return {"role": "tool", "tool_call_id": call_id, "content": "found"}


def function(name="read", parameters=SCHEMA):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def after_hi(*messages):
    return {"messages": [HI, *messages]}


def test_openai_answers_agree_streamed_or_not(server, gpt):
    server.play(FULL)
    with gpt.client.chat.completions.stream(model="m", messages=[HI], stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, strictly(gpt.ask())):
        choice, usage = completion.choices[0], completion.usage
        assert (choice.message.content, choice.message.reasoning_content) == ("Look at é", "hm, so")
        made = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert made == [("read", {"path": "a"}), ("now", {})]
        assert (choice.message.tool_calls[1].id, choice.finish_reason) == ("c2", "tool_calls")
        assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (30, 7, 10)


def test_openai_sends_a_role_first_and_usage_only_on_request(server, gpt):
    server.play(FULL)
    plain = [strictly(chunk) for chunk in gpt.stream()]
    assert plain[0].choices[0].delta.role == "assistant"
    assert all(chunk.choices and not chunk.usage for chunk in plain)
    last = strictly(list(gpt.stream(stream_options={"include_usage": True}))[-1])
    assert (last.choices, last.usage.total_tokens) == ([], 37)


def test_anthropic_answers_agree_streamed_or_not(server, claude):
    server.play(FULL)
    with claude.client.messages.stream(model="m", max_tokens=9, messages=[HI]) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, strictly(claude.ask())):
        thinking, words, first, second = message.content
        assert (thinking.thinking, words.text, message.stop_reason) == ("hm, so", "Look at é", "tool_use")
        assert (first.name, first.input, second.id, second.input) == ("read", {"path": "a"}, "c2", {})
        usage = message.usage
        assert (usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens) == (20, 7, 10)
    events = [strictly(event).type for event in claude.stream()]
    assert events.count("content_block_start") == events.count("content_block_stop") == 4


def test_anthropic_pings(claude):
    create = claude.client.messages.with_streaming_response.create
    with create(model="m", max_tokens=9, messages=[HI], stream=True) as response:
        assert "event: ping" in list(response.iter_lines())


def test_both_formats_give_the_same_view(server, gpt, claude):
    system = [{"role": "system", "content": "one"}, {"role": "developer", "content": [text("two")]}]
    gpt.ask(messages=[*system, HI, calls("a"), reply()], tools=[function()])
    claude.ask(system=[text("one"), text("two")], tools=[tool()], **after_hi(assistant(use()), user(result())))
    found = Msg("tool", "found", call_id="a")
    assert [request.kind for request in server.requests] == ["openai", "anthropic"]
    for request in server.requests:
        assert (request.model, request.system, request.tools) == ("m", "one\n\ntwo", {"read": SCHEMA})
        assert request.messages == [Msg("user", "hi"), Msg("assistant", calls=[Call("read", {}, "a")]), found]
        assert (request.last_user, request.results, request.key) == ("hi", [found], "sk-the-right-key")
        assert request.finished and not request.aborted


def test_each_anthropic_text_block_is_a_message(server, claude):
    claude.ask(**after_hi(assistant(use()), user(result(is_error=True), text("x")), user(text("y"))))
    (request,) = server.requests
    assert request.messages[2:] == [Msg("tool", "found", [], "a", True), Msg("user", "x"), Msg("user", "y")]
    assert (request.last_user, request.results) == ("y", [])


def test_play_repeats_its_last_reply(server, vendor):
    server.play("a b", Answer("abcdef", deltas=3, pace=0.001))
    heard = [list(vendor.texts(vendor.stream())) for _ in range(3)]
    assert heard == [["a", " b"], ["ab", "cd", "ef"], ["ab", "cd", "ef"]]


def test_scripts_may_be_async_and_their_errors_are_kept(server, vendor):
    async def script(request):
        await asyncio.sleep(0)
        return Answer("x", stop=request.last_user)

    server.script, server.record = script, False
    assert vendor.stops(vendor.stream()) == ["hi"]
    server.script = lambda request: request.results[0]
    with pytest.raises(vendor.sdk.InternalServerError):
        vendor.ask()
    assert ([type(error) for error in server.errors], server.requests) == ([IndexError], [])


def test_a_cut_stream_has_no_stop_reason(server, vendor):
    server.play(Answer("a b c", cut_after=2))
    assert list(vendor.texts(vendor.stream())) == ["a", " b"]
    assert vendor.stops(vendor.stream()) == []


def test_an_error_in_the_stream(server, vendor):
    server.play(Answer("a b c", error_after=1))
    texts = vendor.texts(vendor.stream())
    assert next(texts) == "a"
    with pytest.raises(vendor.sdk.APIError, match=r"Overloaded|server had an error"):
        next(texts)


def test_a_hold_waits_without_blocking_others(server, vendor):
    hold = threading.Event()
    server.play(Answer("a b", hold=hold, hold_after=1), "other")
    texts = vendor.texts(vendor.stream())
    assert next(texts) == "a"
    vendor.ask()
    assert [request.finished for request in server.requests] == [False, True]
    hold.set()
    assert list(texts) == [" b"]
    assert server.requests[0].finished


def test_a_hang_up_is_noticed_during_a_hold(server, vendor):
    server.play(Answer("a", hold=threading.Event()))
    vendor.stream().close()
    while not server.requests[0].aborted:
        time.sleep(0.005)
    assert not server.requests[0].finished


def test_stopping_breaks_held_streams():
    with ModelServer() as server:
        server.play(Answer("a", hold=threading.Event()))
        stream = OpenAI(server).stream()
    with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
        list(stream)


def test_scripted_failures(server, vendor):
    server.play(Fail(429, "slow down", {"Retry-After": "3"}))
    with pytest.raises(vendor.sdk.RateLimitError, match="slow down") as caught:
        vendor.ask()
    assert "rate_limit" in caught.value.response.text
    assert caught.value.response.headers["retry-after"] == "3"


def test_raw_bytes_go_out_unchanged(server):
    server.play(Raw([b"da", b"ta: \xff"], "text/plain"))
    response = httpx2.post(server.url + "/v1/chat/completions", json={"model": "m", "messages": [HI]})
    assert (response.content, response.headers["content-type"]) == (b"data: \xff", "text/plain")


def test_models_and_keys(server, vendor):
    server.models, server.key = ["x", "y"], "sk-the-right-key"
    assert [strictly(model).id for model in vendor.client.models.list()] == ["x", "y"]
    server.key = "another"
    for attempt in (vendor.client.models.list, vendor.ask):
        with pytest.raises(vendor.sdk.AuthenticationError) as caught:
            attempt()
        assert ("sk-the-r****-key" in str(caught.value)) == (vendor.kind == "openai")


def test_context_overflow(server, vendor):
    server.context_limit = 200
    vendor.ask()
    with pytest.raises(vendor.sdk.BadRequestError, match=r"maximum context length|prompt is too long"):
        vendor.ask(messages=[user(text("x" * 200))])
    assert (server.overflows, server.rejected, len(server.requests)) == (1, [], 1)


def assert_rejected(server, vendor, body, why):
    with pytest.raises(vendor.sdk.BadRequestError) as caught:
        vendor.ask(**body)
    assert caught.value.type == "invalid_request_error"
    assert why in server.rejected[-1]


@pytest.mark.parametrize(
    ("why", "body"),
    [
        ("provide a model", {"model": ""}),
        ("'messages': empty array", {"messages": []}),
        ("'tools': empty array", {"tools": []}),
        ("array too long", {"tools": [function(f"t{i}") for i in range(129)]}),
        ("does not match pattern", {"tools": [function("a.b")]}),
        ("name': string too long", {"tools": [function("a" * 65)]}),
        ("Invalid schema", {"tools": [function(parameters={"type": "string"})]}),
        ("must be 'function'", {"tools": [{"type": "tool"}]}),
        ("when 'tools' are specified", {"tool_choice": "none"}),
        ("when 'stream' is enabled", {"stream_options": {"include_usage": True}}),
        ("Invalid value: 'model'", after_hi({"role": "model", "content": "x"})),
        ("got null", after_hi({"role": "assistant", "content": None})),
        ("content': empty array", after_hi(user())),
        ("tool_calls': empty array", after_hi(calls())),
        ("response messages: a", after_hi(calls("a"))),
        ("response messages: b", after_hi(calls("a", "b"), reply("a"), HI, reply("b"))),
        ("must be a response to", after_hi(reply())),
        ("Missing required parameter", after_hi(calls("a"), reply(None))),
        ("Duplicate value for 'tool_call_id'", after_hi(calls("a"), reply(), reply())),
        ("Duplicate value for 'id'", after_hi(calls("a", "a"), reply())),
        ("id': string too long", after_hi(calls("a" * 41), reply("a" * 41))),
        ("does not match pattern", after_hi(calls("a", name="no such"), reply())),
        ("arguments': expected a string", after_hi(calls("a", arguments={}), reply())),
    ],
)
def test_openai_rejects(server, gpt, why, body):
    assert_rejected(server, gpt, body, why)


@pytest.mark.parametrize(
    ("why", "body"),
    [
        ("max_tokens: Field required", {"max_tokens": anthropic.omit}),
        ("greater than or equal to 0", {"max_tokens": -1}),
        ("stream_options: Extra inputs", {"stream_options": {}}),
        ("at least one message", {"messages": []}),
        ("at least 1 item", {"tools": []}),
        ("while providing tools", {"tool_choice": {"type": "auto"}}),
        ("name: String should match", {"tools": [tool("a.b")]}),
        ("names must be unique", {"tools": [tool(), tool()]}),
        ("should be 'object'", {"tools": [tool(input_schema={})]}),
        ("system.0: text content blocks must be non-empty", {"system": [text("")]}),
        (
            "Found 5",
            {"system": [text("x", **MARK)] * 2, "tools": [tool(**MARK)], **MARK, **after_hi(user(text("x", **MARK)))},
        ),
        ("'user' or 'assistant'", after_hi({"role": "tool", "content": "x"})),
        ("non-empty content", after_hi(assistant(), HI)),
        ("non-empty content", {"messages": [{"role": "user", "content": ""}]}),
        ("non-whitespace", after_hi(assistant(text(" \n")), HI)),
        ("trailing whitespace", after_hi(assistant(text("so ")))),
        ("text.id: Extra inputs", after_hi(user(text("x", id="1")))),
        ("not allowed in `user`", after_hi(user(use()))),
        ("immediately after: a", after_hi(assistant(use()))),
        ("immediately after: b", after_hi(assistant(use(), use("b")), user(result()))),
        ("immediately after: a", after_hi(assistant(use()), user(text("x"), result()))),
        ("unexpected `tool_use_id`", after_hi(assistant(text("x")), user(result()))),
        ("a single result", after_hi(assistant(use()), user(result(), result()))),
        ("ids must be unique", after_hi(*[assistant(use()), user(result())] * 2)),
        ("id: String should match", after_hi(assistant(use("read:0")), user(result("read:0")))),
        ("1 to 200 characters", after_hi(assistant(use(name="")), user(result()))),
        ("input: Input should be a valid dictionary", after_hi(assistant(use(input="{")), user(result()))),
        ("if `is_error` is true", after_hi(assistant(use()), user(result(content="", is_error=True)))),
        ("must be non-empty", after_hi(assistant(use()), user(result(content=[text("")])))),
    ],
)
def test_anthropic_rejects(server, claude, why, body):
    assert_rejected(server, claude, body, why)


def test_thinking_comes_back_only_as_it_was_sent(server, claude):
    server.play(Answer("x", reasoning="hm"))
    thinking = claude.ask().content[0].to_dict()
    claude.ask(system=[text("x", **MARK)] * 4, **after_hi(assistant(thinking, text("x")), HI))
    for why, blocks in [
        ("Invalid `signature`", [{**thinking, "thinking": "hm!"}, text("x")]),
        ("Invalid `signature`", [{**thinking, "signature": "made up"}, text("x")]),
        ("thinking.cache_control: Extra inputs", [{**thinking, **MARK}, text("x")]),
        ("cannot be `thinking`", [thinking]),
    ]:
        assert_rejected(server, claude, after_hi(assistant(*blocks), HI), why)


@pytest.mark.parametrize("change", [{"system": "new"}, {"tools": [tool()]}, {"messages": [user(text("summary"))]}])
def test_thinking_can_be_bound_to_what_came_before(server, claude, change):
    server.play(Answer("x", reasoning="hm"))
    later = [assistant(claude.ask().content[0].to_dict(), text("x")), HI]
    changed = {**change, "messages": [*change.get("messages", [HI]), *later]}
    claude.ask(**changed)
    server.bind_thinking = True
    claude.ask(messages=[user(text("hi", **MARK)), *later])
    assert_rejected(server, claude, changed, "bound to a different conversation")
    claude.ask(**changed, thinking={"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}})


@pytest.mark.parametrize(
    ("path", "content", "why"),
    [("chat/completions", rb'{"model": "\ud800"}', "not valid JSON"), ("messages", b"{}", "anthropic-version")],
)
def test_malformed_requests(server, path, content, why):
    response = httpx2.post(f"{server.url}/v1/{path}", content=content)
    assert response.status_code == 400
    assert why in response.json()["error"]["message"]


@pytest.mark.parametrize("shape", sorted(ANTHROPIC_FIELDS.keys() - {"message"}))
def test_anthropic_fields_are_those_of_the_sdk(shape):
    types = anthropic.types
    special = {"request": types.message_create_params.MessageCreateParamsStreaming, "tool": types.ToolParam}
    declared = special.get(shape) or getattr(types, shape.title().replace("_", "") + "BlockParam")
    required, optional = ANTHROPIC_FIELDS[shape]
    sent_as_headers = {"user_profile_id", "workspace_id"}
    assert {*required, *optional.split()} == typing.get_type_hints(declared).keys() - sent_as_headers
