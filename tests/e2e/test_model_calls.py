"""What a run makes of a provider's failures. Decoding alone is tested in tests/providers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from coterie.v1 import runs_pb2 as pb
from tests.support.install import KEY, eventually, unique
from tests.support.model_server import Answer, Call, Fail, Raw
from tests.support.scripts import kinds, read_until, shown_text, then_report


def events_of(person, agent, **request):
    return list(person.events(pb.StartRunRequest(agent=agent, text="Go.", **request)))


@pytest.mark.parametrize("breakage", ["cut_after", "error_after"])
def test_a_broken_stream_is_discarded_and_tried_again(admin, model, wire, hold, breakage):
    model.play(Answer("wrong start of text", hold=hold, hold_after=1, **{breakage: 2}), "The right answer.")
    stream = admin.events(pb.StartRunRequest(agent=admin.agent(model=wire), text="Go."))
    events = read_until(stream, "text")
    hold.set()
    events += stream

    assert [kind for kind in kinds(events) if kind != "text"] == [
        "accepted",
        "discard",
        "notice",
        "message_end",
        "finished",
    ]
    assert shown_text(events) == events[-1].finished.output == "The right answer."
    assert "wrong" not in json.dumps(model.requests[1].body)


def test_a_partial_call_never_runs(admin, model, wire):
    model.play(Answer(calls=[Call("files_list", {})], cut_after=1), "No tools.")
    events = events_of(admin, admin.reader(model=wire))
    assert "tool_call" not in kinds(events) and events[-1].finished.output == "No tools."


def test_a_stream_that_always_breaks_is_a_failure(admin, model):
    model.play(Answer("half an answer", cut_after=1))
    events = events_of(admin, admin.agent())
    run = events[-1].finished
    assert (run.status, run.output, shown_text(events), len(model.requests)) == (pb.RUN_STATUS_FAILED, "", "", 4)
    gaps = [after.time - before.time for before, after in zip(model.requests, model.requests[1:], strict=False)]
    assert gaps[0] > 0.2 and gaps[2] > 0.9


def test_an_empty_answer_is_not_a_success(admin, model, wire):
    model.play(Answer(" "), "Now an answer.")
    assert admin.run(admin.agent(model=wire), "Go.").output == "Now an answer."


def test_fallback_crosses_vendors_and_leaves_reasoning_behind(admin, model):
    agent = admin.reader(model="anthropic/m", fallback_models=["gone/m", "openai/other"])
    thinking = Answer(reasoning="private thought", calls=[Call("files_list", {})])
    model.script = lambda r: "Done." if r.kind == "openai" else Fail(529) if r.results else thinking

    events = events_of(admin, agent)

    run = events[-1].finished
    assert (run.output, run.model) == ("Done.", "openai/other")
    assert [r.kind for r in model.requests] == ["anthropic"] * 4 + ["openai"]
    assert "private thought" in json.dumps(model.requests[1].body)
    assert "private thought" not in json.dumps(model.requests[-1].body) + str(events)


def test_a_refused_key_fails_at_once_without_showing_it(admin, model, wire):
    model.play(Fail(401, f"bad key {KEY}"))
    run = admin.run(admin.agent(model=wire), "Go.")
    assert (run.status, len(model.requests)) == (pb.RUN_STATUS_FAILED, 1)
    assert "coterie provider" in run.error and KEY not in run.error


@pytest.mark.both_setups
def test_retry_after_holds_for_every_session_on_the_key(install, admin, model):
    key = unique("sk-limited-key-")
    first, second = (admin.agent(model=install.provider(key=key)) for _ in range(2))
    model.play(Fail(429, headers={"Retry-After": "3"}), "ok")
    stream = admin.events(pb.StartRunRequest(agent=first, text="Go."))
    read_until(stream, "notice")

    assert admin.run(admin.agent(), "Another key is not held up.").output == "ok"
    with ThreadPoolExecutor(12) as threads:
        assert {run.output for run in threads.map(lambda _: admin.run(second, "Go."), range(12))} == {"ok"}

    assert list(stream)[-1].finished.output == "ok"
    limited, *later = (request.time for request in model.requests if request.key == key)
    assert len(later) == 13 and min(later) - limited >= 3


def test_a_paused_turn_is_continued_up_to_a_cap(admin, model):
    agent = admin.agent(model="anthropic/m")
    model.play(Answer("One,", stop="pause_turn"), " two.")
    assert admin.run(agent, "Go.").output == "One, two."

    model.play(Answer("More.", stop="pause_turn"))
    run = admin.run(agent, "Go.")
    assert run.status == pb.RUN_STATUS_FAILED and "paused 9 times" in run.error


@pytest.mark.parametrize(
    ("name", "stop", "error"),
    [
        ("anthropic/m", "refusal", "refused"),
        ("openai/m", "content_filter", "refused"),
        ("anthropic/m", "new", "unknown"),
    ],
)
def test_other_stops_are_reported_and_their_calls_do_not_run(admin, model, name, stop, error):
    model.play(Answer("Partly", calls=[Call("files_list", {})], stop=stop), "Fine.")
    agent = admin.reader(model=name)
    run = admin.run(agent, "Go.")
    assert (run.status, run.output) == (pb.RUN_STATUS_FAILED, "Partly") and error in run.error and stop in run.error

    admin.run(agent, "Again.", session=run.session)
    assert all("not run" in message.text for message in model.requests[-1].messages if message.role == "tool")


def test_an_answer_at_the_output_limit_is_marked(admin, model):
    model.play(Answer("As far as", stop="length"))
    run = admin.run(admin.agent(), "Go.")
    assert (run.status, run.truncated) == (pb.RUN_STATUS_COMPLETED, True)


def test_missing_and_repeated_call_ids_are_replaced_and_sent_back(admin, model):
    listing = Answer(calls=[Call("files_list", {}, id=""), Call("files_list", {}, id="call_0")])
    model.play(listing, listing, "Done.")
    events = events_of(admin, admin.reader())

    stored = [event.tool_call.id for event in events if event.HasField("tool_call")]
    assert len(set(stored)) == 4 and all(stored)
    assert [result.call_id for result in model.requests[-1].results] == stored


@pytest.mark.parametrize(
    ("arguments", "stop", "why"),
    [
        ('{"path": knowledge}', None, "not valid JSON"),
        ('{"path": "knowl', "length", "cut off"),
        ("", "length", "cut off"),
        ('{"path": 7}', None, "`$.path`"),
        ("[1]", None, "Expected `object`"),
    ],
)
def test_bad_arguments_run_nothing_and_say_why(admin, model, arguments, stop, why):
    model.script = then_report(Answer(calls=[Call("files_list", arguments)], stop=stop))
    output = admin.run(admin.reader(), "Go.").output
    assert "nothing was run" in output and why in output


def test_cost_comes_from_the_override_and_is_otherwise_unknown(install, admin, model):
    model.play(Answer("ok", usage=(1000, 200), cached=400))
    priced = admin.run(admin.agent(model=install.provider(input_price=2, output_price=10, cache_read_price=1)), "Go.")
    assert priced.usage.cost_usd == pytest.approx((600 * 2 + 400 * 1 + 200 * 10) / 1e6)

    unknown = admin.json("run", admin.agent(model="openai/gpt-4o"), "Go.")["usage"]
    assert (unknown["input_tokens"], unknown["output_tokens"], unknown["cost_usd"]) == (1000, 200, None)


def test_a_cancel_closes_the_connection_to_the_provider(admin, model, wire, hold):
    model.play(Answer("Some text, and never the rest", hold=hold, hold_after=2))
    run = admin.start(admin.agent(model=wire))
    read_until(admin.watch(run), "text")

    cancelled = admin.cancel(run)

    assert (cancelled.status, cancelled.output.strip()) == (pb.RUN_STATUS_CANCELLED, "Some text,")
    assert cancelled.usage.estimated and cancelled.usage.input_tokens
    eventually(lambda: model.requests[0].aborted)


def test_half_characters_and_counts_below_zero_are_harmless(admin, model):
    deltas = [{"content": text} for text in ("a \ud83d", "\ude00 b")]
    frames = [{"choices": [{"delta": delta}]} for delta in deltas]
    frames.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"prompt_tokens": -1}})
    model.play(Raw([f"data: {json.dumps(frame)}\n\n".encode() for frame in frames]))
    run = admin.run(admin.agent(), "Go.")
    assert (run.output, run.usage.estimated) == ("a 😀 b", True)
