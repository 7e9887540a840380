import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie import limits
from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_LENGTH, STOP_PAUSE, STOP_REFUSAL, STOP_UNKNOWN
from coterie.v1.runs_pb2 import Usage
from coterie_runner.providers.interface import Fault, ModelError
from tests.providers.wire import DONE, answer, block, calls_of, chunk, data, decode, event, stop, text_of


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def failure(kind, *reads):
    with pytest.raises(ModelError) as caught:
        decode(kind, *reads)
    return caught.value


RICH = {
    "openai": data({"choices": []})
    + chunk(role="assistant", content=None, tool_calls=None, reasoning_content="hm é")
    + chunk("", content="Grüße \u2028")
    + chunk(content="🙂\n")
    + piece("read", '{"p":', index=0, id="a")
    + piece(None, '"ü"}', index=0)
    + chunk("tool_calls")
    + data({"usage": {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}})
    + DONE,
    "anthropic": event("message_start", message={"usage": {"input_tokens": 6, "cache_read_input_tokens": 4}})
    + block(0, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "hm é"})
    + event("ping")
    + block(1, {"type": "text", "text": "Grüße \u2028"}, {"type": "text_delta", "text": "🙂\n"})
    + block(2, {"type": "tool_use", "id": "a", "name": "read"}, {"partial_json": '{"p":'}, {"partial_json": '"ü"}'})
    + stop("tool_use", output_tokens=5, input_tokens=None),
}
VARIATIONS = {
    "clean": lambda body: body,
    "crlf": lambda body: body.replace(b"\n", b"\r\n"),
    "cr": lambda body: body.replace(b"\n", b"\r"),
    "no space": lambda body: body.replace(b"data: ", b"data:"),
    "no blank lines": lambda body: body.replace(b"\n\n", b"\n"),
    "keep-alives": lambda body: body.replace(b"\n\n", b"\n\n: working\n\ndata:\n\ndata: null\nid: 4\nretry: 9\n\n"),
    "no end marker or last newline": lambda body: body.replace(DONE, b"").replace(event("message_stop"), b"").rstrip(),
    "data on two lines": lambda body: body.replace(b"data: {", b"data: {\ndata: "),
    "byte order mark": lambda body: b"\xef\xbb\xbf" + body,
    "more after the end": lambda body: body + chunk(content="late") + b"data: {]\n\n",
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_harmless_variations_give_the_same_reply(kind, variation):
    body = VARIATIONS[variation](RICH[kind])
    reply = decode(kind, body)
    assert text_of(reply) == "Grüße \u2028🙂\n"
    assert calls_of(reply) == [("a", "read", '{"p":"ü"}')]
    assert "hm é" in json.loads(reply.parts[0].opaque).values()
    assert (reply.stop, reply.usage) == (STOP_DONE, Usage(input_tokens=10, output_tokens=5, cache_read_tokens=4))
    assert decode(kind, *(bytes([byte]) for byte in body)) == reply


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(RICH)), st.sampled_from(list(VARIATIONS)), st.data())
def test_where_a_stream_is_cut_never_matters(kind, variation, draws):
    body = VARIATIONS[variation](RICH[kind])
    cuts = sorted(draws.draw(st.lists(st.integers(0, len(body)), max_size=30)))
    assert decode(kind, *(body[a:b] for a, b in pairwise([0, *cuts, len(body)]))) == decode(kind, RICH[kind])


def test_a_stream_that_ends_before_its_stop_reason_fails(kind):
    body = RICH[kind]
    last = body.rindex(b'"tool_calls"}' if kind == "openai" else b'"tool_use"}')
    assert {failure(kind, body[:end]).fault for end in range(last)} == {Fault.TRANSIENT}


A, B = '{"n":1}', '{"n":2}'
TWO_CALLS = {
    "no index": [piece("f", A, id="a"), piece("g", "", id="b"), piece(None, B)],
    "both at index 0": [piece("f", A, id="a", index=0), piece("g", "", id="b", index=0), piece(None, B, index=0)],
    "interleaved": [
        piece("f", id="a", index=0),
        piece("g", B[:3], id="b", index=1),
        piece("", A, id="", index=0),
        piece(None, B[3:], index=1),
    ],
    "name and id repeated": [piece("f", A[:5], id="a"), piece("g", B, id="b"), piece("f", A[5:], id="a")],
    "objects": [piece("f", {"n": 1}, id="a", index=0), piece("g", {"n": 2}, id="b", index=1)],
    "placeholder": [piece("f", "{}", id="a", index=0), piece(None, A, index=0), piece("g", B, id="b", index=1)],
    "an id a delta": [piece("f", A[:2], id="a", index=0), piece(None, A[2:], id="z", index=0), piece("g", B, id="b")],
}


@pytest.mark.parametrize("shape", TWO_CALLS)
def test_two_calls_are_told_apart(shape):
    reply = decode("openai", *TWO_CALLS[shape], chunk("stop"))
    assert (calls_of(reply), reply.stop) == ([("a", "f", A), ("b", "g", B)], STOP_DONE)


@pytest.mark.parametrize("id", ["", "call_0"])
def test_whole_calls_that_share_index_and_id_stay_apart(id):
    reply = decode("openai", piece("f", A, id=id, index=0), piece("f", B, id=id, index=0), chunk("stop"))
    assert calls_of(reply) == [(id, "f", A), (id, "f", B)]


def test_the_old_function_call_field_with_a_name_in_pieces():
    frames = chunk(function_call={"name": "re"}), chunk("function_call", function_call={"name": "ad", "arguments": A})
    assert calls_of(decode("openai", *frames)) == [("", "read", A)]


def test_no_arguments_mean_an_empty_object_unless_the_limit_cut_them_off():
    use = block(0, {"type": "tool_use", "id": "a", "name": "f", "input": {}})
    assert calls_of(decode("anthropic", use, stop("tool_use"))) == [("a", "f", "{}")]
    assert calls_of(decode("anthropic", use, stop("max_tokens"))) == [("a", "f", "")]
    cut = decode("openai", piece("f", id="a"), piece("g", A[:3], id="b"), chunk("length"))
    assert calls_of(cut) == [("a", "f", "{}"), ("b", "g", A[:3])]


@pytest.mark.parametrize(
    ("kind", "reason", "expected"),
    [
        ("openai", "eos", STOP_DONE),
        ("openai", "STOP", STOP_DONE),
        ("openai", "length", STOP_LENGTH),
        ("openai", "content_filter", STOP_REFUSAL),
        ("openai", "bored", STOP_UNKNOWN),
        ("anthropic", "model_context_window_exceeded", STOP_LENGTH),
        ("anthropic", "pause_turn", STOP_PAUSE),
        ("anthropic", "refusal", STOP_REFUSAL),
        ("anthropic", "bored", STOP_UNKNOWN),
    ],
)
def test_stop_reasons(kind, reason, expected):
    reply = decode(kind, answer(kind, "Hi", reason=reason))
    assert (reply.stop, reply.stop_detail, reply.HasField("usage")) == (expected, reason, False)


def test_a_refusal_field_is_a_refusal():
    reply = decode("openai", chunk(refusal="I cannot."), chunk("stop"))
    assert (text_of(reply), reply.stop) == ("I cannot.", STOP_REFUSAL)


def test_usage_on_the_first_chunk_with_reasoning_only_in_the_total():
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 30, "prompt_cache_hit_tokens": 8}
    reply = decode("openai", data({"choices": [], "usage": usage}), answer("openai", "Hi"))
    assert reply.usage == Usage(input_tokens=10, output_tokens=20, cache_read_tokens=8)


@pytest.mark.parametrize(
    ("kind", "frame", "fault", "words"),
    [
        ("openai", data({"error": {"message": "upstream died", "code": 502}}), Fault.TRANSIENT, "upstream died"),
        ("openai", data({"error": "out of memory"}), Fault.TRANSIENT, "out of memory"),
        ("openai", data({"object": "error", "message": "bad", "code": 400}), Fault.PERMANENT, "bad"),
        ("openai", b'error: {"message":"exceeds the available context size"}\n\n', Fault.OVERFLOW, "context"),
        ("openai", chunk("error"), Fault.TRANSIENT, "gave up"),
        ("openai", b"data: {]\n\n" + chunk("stop"), Fault.TRANSIENT, "cannot be read"),
        ("openai", chunk(content="Hi") + DONE, Fault.TRANSIENT, "ended before"),
        ("anthropic", event("error", error={"type": "overloaded_error", "message": "Busy"}), Fault.TRANSIENT, "Busy"),
        ("anthropic", stop("model_context_window_exceeded"), Fault.OVERFLOW, "context window"),
        ("anthropic", b"<html><title>Sign in</title></html>", Fault.PERMANENT, "a web page (Sign in)"),
        ("openai", b'{"status": "up"}', Fault.PERMANENT, "base URL"),
        ("openai", b'{"error": {"message": "Unexpected endpoint"}}', Fault.TRANSIENT, "Unexpected endpoint"),
    ],
)
def test_failures_after_status_200(kind, frame, fault, words):
    error = failure(kind, frame)
    assert error.fault == fault
    assert words in error.message


def test_an_answer_that_is_not_streamed(kind):
    message = {"content": "Hi", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": A}}]}
    blocks = [{"type": "text", "text": "Hi"}, {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}]
    whole = {
        "openai": {"choices": [{"message": message, "finish_reason": "tool_calls"}]},
        "anthropic": {"type": "message", "content": blocks, "stop_reason": "tool_use"},
    }
    reply = decode(kind, json.dumps(whole[kind], indent=1).encode())
    assert (text_of(reply), calls_of(reply), reply.stop) == ("Hi", [("a", "f", A)], STOP_DONE)


def test_fragments_of_reasoning_details_are_joined():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x", "index": 0}
    fragments = [text | {"text": "a"}, text | {"text": "b"}, text | {"signature": "s"}, sealed]
    reply = decode("openai", *(chunk(reasoning_details=[fragment]) for fragment in fragments), chunk("stop"))
    assert json.loads(reply.parts[0].opaque) == {"reasoning_details": [text | {"text": "ab", "signature": "s"}, sealed]}


def test_unknown_blocks_are_kept_whole():
    search, hidden = {"type": "server_tool_use", "id": "s", "input": {}}, {"type": "redacted_thinking", "data": "x"}
    reply = decode("anthropic", block(0, search, {"partial_json": A}), block(1, hidden), stop("pause_turn"))
    assert [json.loads(part.opaque) for part in reply.parts] == [search | {"input": {"n": 1}}, hidden]


BIG = "é" * (limits.ANSWER_BYTES // 8)


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        pytest.param("openai", chunk(content=BIG), id="text"),
        pytest.param("openai", chunk(reasoning=BIG), id="reasoning"),
        pytest.param("openai", piece(None, BIG), id="arguments"),
        pytest.param("anthropic", block(0, {"type": "thinking"}, {"thinking": BIG}), id="thinking"),
        pytest.param("anthropic", BIG.encode() * 2, id="one line"),
    ],
)
def test_an_endless_answer_is_refused(kind, read):
    assert "over the limit" in failure(kind, *[read] * 5).message
