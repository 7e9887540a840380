"""Properties of the fold and of what watchers see, over arbitrary runs."""

from hypothesis import given
from hypothesis import strategies as st

from coterie.internal.v1 import journal_pb2 as pb
from coterie.v1 import runs_pb2
from coterie_runner.compaction import choose_cut
from coterie_runner.state import SessionState, calls_of
from coterie_runner.viewing import Draft, Viewer
from tests.support.scripts import kinds, shown_text

texts = st.text("ab é😀", min_size=1, max_size=4)
# Each attempt: its deltas, how it ends, and how many tools it calls.
attempts = st.tuples(st.lists(texts, max_size=3), st.sampled_from(["reply", "failure", "crash"]), st.integers(0, 3))


class Journal:
    def __init__(self):
        self.entries, self.state = [], SessionState()

    def add(self, run, **kind):
        self.entries.append(pb.Entry(seq=len(self.entries) + 1, run=run, **kind))
        return self.state.apply(self.entries[-1])

    def accept(self, run):
        return self.add(run, accepted=pb.Accepted(run=runs_pb2.Run(id=run, input=f"input of {run}")))

    def reply(self, run, text, calls, attempt=""):
        ids = [f"call{len(self.entries)}.{n}" for n in range(calls)]
        parts = [pb.Part(text=text), *(pb.Part(call=runs_pb2.ToolCall(id=call)) for call in ids)]
        self.add(run, reply=pb.Reply(parts=parts, attempt=attempt))
        return ids

    def answer(self, run, call):
        self.add(run, tool_done=pb.ToolDone(result=runs_pb2.ToolResult(call_id=call, text="x" * 40)))

    def end(self, run):
        self.add(run, ended=pb.Ended(status=runs_pb2.RUN_STATUS_CANCELLED))


def assert_paired(messages):
    expected = []
    for message in messages:
        if message.HasField("result"):
            assert message.result.call_id == expected.pop(0)
        else:
            assert not expected
            expected = [call.id for call in calls_of(message.reply)]
    assert not expected


@given(st.lists(attempts, max_size=5), st.randoms(use_true_random=False), st.sampled_from([2, 3]))
def test_a_watcher_who_comes_and_goes_ends_with_the_stored_text(steps, chance, detail):
    journal, events, cursor, stored = Journal(), [], runs_pb2.Cursor(), ""
    run = journal.accept("r")

    def look(draft, times):
        nonlocal cursor
        viewer = Viewer(run, cursor, detail)
        for _ in range(times):
            if not viewer.done and (update := viewer.catch_up(journal.state.seq, draft)):
                events.extend(update.events)
                cursor = update.cursor

    journal.add("r", started=pb.Started())
    for deltas, outcome, calls in steps:
        draft = Draft()
        for delta in deltas:
            draft.add(delta)
            look(draft, chance.randint(0, 3))
        if outcome == "reply":
            stored += draft.text
            for call in journal.reply("r", draft.text, calls, draft.attempt):
                journal.answer("r", call)
        elif outcome == "failure":
            journal.add("r", notice=pb.Notice(text="again"))
        look(None, chance.randint(0, 2))
    journal.end("r")
    look(None, 100)

    assert shown_text(events) == stored
    assert (kinds(events)[0], kinds(events)[-1], kinds(events).count("finished")) == ("accepted", "finished", 1)


@given(st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_every_call_has_its_result_however_runs_are_cut_short_or_compacted(runs, chance):
    journal = Journal()
    state = journal.state
    journal.accept("r0")
    for number, steps in enumerate(runs):
        run = f"r{number}"
        journal.add(run, started=pb.Started())
        journal.accept(f"r{number + 1}")
        for calls in steps:
            if chance.random() < 0.4:
                cut = choose_cut(state.messages, state.input_at, chance.randint(0, 1500))
                assert_paired(state.messages[cut:])
                kept = [pb.Message(user="summary"), *state.messages[cut:]]
                journal.add(run, checkpoint=pb.Checkpoint(messages=kept))
            ids = journal.reply(run, "text", calls)
            answered = chance.sample(ids, len(ids) if chance.random() < 0.7 else chance.randint(0, len(ids)))
            for call in answered:
                journal.answer(run, call)
            if len(answered) < len(ids):
                break
        journal.end(run)
        assert_paired(state.messages)

    reloaded = SessionState(journal.entries[state.start_seq - 1 :])
    assert (reloaded.messages, list(reloaded.runs)) == (state.messages, [f"r{len(runs)}"])
