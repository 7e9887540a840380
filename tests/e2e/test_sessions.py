import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from coterie import limits
from coterie.client import Code, CoterieError
from coterie.client.aio import AsyncClient
from coterie.v1 import agents_pb2, files_pb2
from coterie.v1 import runs_pb2 as pb
from tests.support.install import eventually, unique
from tests.support.model_server import Answer
from tests.support.scripts import calling, kinds, read_until, shown_text


def said(request):
    return [(message.role, message.text) for message in request.messages]


@pytest.mark.both_setups
def test_messages_that_arrive_mid_run_are_answered_in_order(admin, model, hold):
    model.script = lambda request: Answer(f"re {request.last_user}", hold=hold)
    agent = admin.agent()
    first = admin.start(agent, "one")
    second, dropped, third = (admin.start(agent, text, session=first.session) for text in ("two", "never", "three"))
    assert [admin.show(run).status for run in (first, second)] == [pb.RUN_STATUS_RUNNING, pb.RUN_STATUS_QUEUED]
    assert admin.cancel(dropped).status == pb.RUN_STATUS_CANCELLED

    hold.set()

    assert admin.wait(third).output == "re three"
    assert [text for _, text in said(model.requests[-1])] == ["one", "re one", "two", "re two", "three"]
    assert [run["input"] for run in admin.json("sessions", "show", first.session)] == ["one", "two", "never", "three"]


def test_the_inbox_is_bounded(admin, model, hold):
    model.play(Answer("ok", hold=hold))
    agent = admin.agent()
    session = admin.start(agent).session
    last = [admin.start(agent, session=session) for _ in range(limits.INBOX_RUNS - 1)][-1]
    with pytest.raises(CoterieError) as refusal:
        admin.start(agent, session=session)
    assert (refusal.value.code, refusal.value.retry_after) == (Code.RESOURCE_EXHAUSTED, 5)
    hold.set()
    assert admin.wait(last).output == "ok"


@pytest.mark.both_setups
def test_concurrent_messages_to_one_session_all_count(admin, model):
    model.script = lambda request: f"{len(request.messages)}"
    agent = admin.agent()
    session = admin.run(agent, "first").session
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda n: admin.run(agent, f"m{n}", session=session), range(40)))
    assert sorted(int(run.output) for run in runs) == list(range(3, 83, 2))


@pytest.mark.both_setups
@pytest.mark.parametrize("continued", [False, True])
def test_a_repeated_request_makes_one_run(admin, model, continued):
    agent, request_id = admin.agent(), unique("request")
    session = admin.run(agent, "Hello.").session if continued else ""
    model.reset()
    with ThreadPoolExecutor(6) as threads:
        runs = list(threads.map(lambda _: admin.run(agent, "Go.", session=session, request_id=request_id), range(18)))
    assert len({run.SerializeToString() for run in runs}) == len(model.requests) == 1

    with pytest.raises(CoterieError, match="another message"):
        admin.run(agent, "Something else.", session=session, request_id=request_id)


@pytest.mark.both_setups
@pytest.mark.parametrize("ended", [False, True])
def test_a_watcher_picks_the_stream_up_where_it_left(admin, model, hold, ended):
    model.play(Answer("alpha βeta gamma delta", hold=hold, hold_after=2))
    events = []
    with closing(admin.runner.start_run(pb.StartRunRequest(agent=admin.agent(), text="Go."))) as responses:
        while "βeta" not in shown_text(events):
            update = next(responses).update
            events += update.events
    run = events[0].accepted
    if ended:
        hold.set()
        admin.wait(run)
    rest = admin.events(pb.WatchRunRequest(id=run.id, cursor=update.cursor))
    hold.set()
    events += rest

    assert shown_text(events) == "alpha βeta gamma delta"
    assert [kind for kind in kinds(events) if kind != "text"] == ["accepted", "message_end", "finished"]


def test_a_watcher_who_does_not_read_holds_nobody_up_and_misses_nothing(admin, model):
    agent = admin.reader(files={"knowledge/a.txt": "x" * 60_000}, max_steps=200)
    many = Answer(calls=calling("files_read", path="knowledge/a.txt").calls * 120)
    model.script = lambda request: "Done." if request.results else many
    slow = admin.events(pb.StartRunRequest(agent=agent, text="Go."))
    run = next(slow).accepted
    assert admin.wait(run).output == "Done."
    assert kinds(slow).count("tool_result") == 120


def test_the_step_limit_ends_a_run_and_the_session_goes_on(admin, model, wire):
    model.play(calling("files_list"))
    agent = admin.reader(model=wire, max_steps=3)
    run = admin.run(agent, "Go.")
    assert (run.status, len(model.requests)) == (pb.RUN_STATUS_FAILED, 3) and "3 steps" in run.error

    model.play("Fine.")
    assert admin.run(agent, "Stop that.", session=run.session).output == "Fine."


def test_the_time_limit_ends_a_run_and_keeps_its_text(admin, model, hold):
    model.play(Answer("Begun but never ended", hold=hold, hold_after=1))
    run = admin.run(admin.agent(max_seconds=1), "Go.")
    assert (run.status, run.output.strip()) == (pb.RUN_STATUS_FAILED, "Begun") and "time limit of 1 s" in run.error


def test_cancelling_a_finished_run_changes_nothing(admin, model):
    run = admin.run(admin.agent(), "Go.")
    assert admin.cancel(run) == run


def summarizing(answer):
    return lambda request: "SUMMARY of it all" if "<transcript>" in request.last_user else answer(request)


@pytest.mark.both_setups
def test_a_long_session_is_compacted_between_exchanges(install, admin, model):
    agent = admin.reader(model=install.provider(context_window=4000), files={"knowledge/a.md": "fact " * 200})
    model.script = summarizing(lambda r: "noted " * 50 if r.results else calling("files_read", path="knowledge/a.md"))
    session = ""
    for number in range(20):
        run = admin.run(agent, f"Question {number}.", session=session)
        assert run.status == pb.RUN_STATUS_COMPLETED
        session = run.session

    first, second, *_ = last = model.requests[-1].messages
    assert "SUMMARY of it all" in first.text and "Question" in first.text + second.text and len(last) < 35
    assert max(len(str(request.body["messages"])) for request in model.requests) < 4000 * 4
    assert len(admin.json("sessions", "show", session)) == 20


def test_a_window_that_is_smaller_than_thought_is_found_out(admin, model, wire):
    history = [pb.PriorMessage(from_agent=bool(n % 2), text=f"message {n} " + "word " * 200) for n in range(100)]
    model.context_limit, model.script = 12_000, summarizing(lambda request: "Answered.")
    events = list(admin.events(pb.StartRunRequest(agent=admin.agent(model=wire), text="And now?", history=history)))

    assert shown_text(events) == "Answered." and model.requests[-1].last_user.endswith("And now?")
    read = "".join(request.last_user for request in model.requests[:-1])
    assert sum(f"message {n} " in read for n in range(100)) > 85


def test_one_long_run_is_compacted_and_keeps_its_request(admin, model):
    agent = admin.reader(files={"knowledge/a.md": "fact " * 600})
    steps = iter([calling("files_read", path="knowledge/a.md")] * 12 + ["Done."])
    model.context_limit, model.script = 15_000, summarizing(lambda request: next(steps))
    assert admin.run(agent, "Read it all, please.").output == "Done."
    assert model.overflows and model.requests[-1].last_user.endswith("Read it all, please.")


@pytest.mark.parametrize("summary", ["short", "long " * 5000], ids=["input too long", "summary too long"])
def test_compaction_stops_when_nothing_shrinks(admin, model, summary):
    agent = admin.agent()
    session = admin.run(agent, "word " * 500).session
    model.context_limit = 6000
    model.play(summary)
    run = admin.run(agent, "word " * (2000 if summary == "short" else 900), session=session)
    assert run.status == pb.RUN_STATUS_FAILED and "context window" in run.error
    assert len(model.requests) + model.overflows < 15


@pytest.mark.parametrize(
    ("request_fields", "error"),
    [
        ({"text": " \n"}, "empty"),
        ({"text": "x" * (limits.INPUT_BYTES + 1)}, "4 MB"),
        ({"session": "../nope"}, "no session"),
        ({"session": "0" * 20}, "no session"),
        ({"agent": "nobody\0"}, "no agent"),
        ({"request_id": "r" * 300}, "request id"),
    ],
)
def test_a_bad_request_starts_nothing(admin, model, request_fields, error):
    agent = admin.agent()
    with pytest.raises(CoterieError, match=error):
        admin.start(**{"agent": agent} | request_fields)
    assert not admin.runner.list_runs(pb.ListRunsRequest(agent=agent)).runs


def test_a_session_stays_with_its_agent(admin, model):
    run = admin.run(admin.agent(), "Go.")
    with pytest.raises(CoterieError, match=f"is with {run.agent}"):
        admin.run(admin.agent(), "Go.", session=run.session)


@pytest.mark.both_setups
def test_lists_are_paged_and_idle_sessions_leave_the_hosts(admin, model):
    agent = admin.agent()
    started = [admin.run(agent, f"m{n}").id for n in range(7)]
    listed, request = [], pb.ListRunsRequest(agent=agent, page_size=3)
    for size in (3, 3, 1):
        page = admin.runner.list_runs(request)
        assert len(page.runs) == size
        listed += page.runs
        request.page_token = page.next_page_token
    assert ([run.id for run in listed], request.page_token) == (started[::-1], "")
    assert [session["title"] for session in admin.json("sessions", "list", "--agent", agent)][:2] == ["m6", "m5"]
    eventually(lambda: not any(host.sessions for host in admin.hosts()))


async def test_the_async_client(install, admin, model):
    model.script = lambda request: request.last_user.upper()
    agent = admin.agent()
    async with AsyncClient(install.url, admin.token) as client:
        runs = await asyncio.gather(*(client.run(agent, f"word {n}") for n in range(150)))
        assert [run.output for run in runs] == [f"WORD {n}" for n in range(150)]
        stored = await client.files.put_file([files_pb2.PutFileRequest(agent=agent, path="a", data=b"abc", size=3)])
        assert stored.file.path == "users/admin/workspace/a"
        with pytest.raises(CoterieError, match="did you mean"):
            await client.agents.get_agent(agents_pb2.GetAgentRequest(name=agent + "x"))
        with pytest.raises(CoterieError, match="empty"):
            await client.run(agent, "")


def test_the_first_text_comes_before_the_rest_is_written(admin, model, wire, hold):
    model.play(Answer("First and the rest", hold=hold, hold_after=1))
    stream = admin.events(pb.StartRunRequest(agent=admin.agent(model=wire), text="Go."))
    assert read_until(stream, "text")[-1].text.strip() == "First"


def test_a_message_that_fits_no_model_does_not_spoil_its_session(admin, model):
    agent, model.context_limit = admin.agent(), 8000
    run = admin.run(agent, "word " * 100_000)
    assert admin.run(agent, "Sorry. Hello.", session=run.session).output == "ok"
    assert len(model.requests) == 1 and "too long" in model.requests[0].last_user
