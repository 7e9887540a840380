"""Compares what clients were told and what the model server saw with the records."""

from collections import Counter, defaultdict
from itertools import pairwise

from sqlalchemy import text

from coterie.internal.v1.convening_pb2 import Minutes
from coterie.internal.v1.journal_pb2 import Entry
from coterie.v1 import runs_pb2 as pb
from coterie_runner.state import calls_of, text_of
from tests.chaos.load import CHILDREN, TURNS, task_of
from tests.support.scripts import kinds, shown_text

# The database itself notes each append under an old epoch, whatever the hosts believe.
WITNESS = """
CREATE TABLE stale_writes (session_id text, seq bigint);
CREATE FUNCTION witness() RETURNS trigger AS $$ BEGIN
    INSERT INTO stale_writes SELECT NEW.session_id, NEW.seq FROM sessions
    WHERE id = NEW.session_id AND epoch <> NEW.epoch;
    RETURN NEW;
END $$ LANGUAGE plpgsql;
CREATE TRIGGER witness BEFORE INSERT ON entries FOR EACH ROW EXECUTE FUNCTION witness();
"""
# A host that was frozen between a commit and its next call makes that call when it is thawed.
_THAW_SECONDS = 5


class Checker:
    def __init__(self, connection, jobs, requests, thaws):
        self.problems = defaultdict(list)
        self.repeated_calls = 0
        self.runs = {
            row.id: pb.Run.FromString(row.data) for row in connection.execute(text("SELECT id, data FROM runs"))
        }
        self._journals = defaultdict(list)
        self._by_task = defaultdict(list)
        self._woken = defaultdict(list)
        self._turns = Counter(run.meeting for run in self.runs.values())
        self._writes = Counter(
            path.partition("done/")[2] for path in connection.scalars(text("SELECT path FROM versions"))
        )
        stored = map(Minutes.FromString, connection.scalars(text("SELECT data FROM meetings")))
        self._meetings = {minutes.meeting.id: minutes.meeting for minutes in stored}
        for run in self.runs.values():
            (self._woken[run.woken_by] if run.woken_by else self._by_task[run.input]).append(run)
        self._check_sessions(connection)
        for run in self.runs.values():
            self._check_run(run)
        for job in jobs:
            self._check_job(job)
        self._check_model(requests, thaws)
        replies = sum(len(self._of(run, "reply")) for run in self.runs.values())
        counted = connection.scalar(text("SELECT sum(calls) FROM spend"))
        self._require(
            replies <= counted <= len(requests) + len(self.runs) / 10, "spend was lost or counted twice", counted
        )

    def _require(self, holds, problem, example):
        if not holds:
            self.problems[problem].append(example)

    def _of(self, run, kind):
        return [getattr(entry, kind) for entry in self._journals[run.id] if entry.HasField(kind)]

    def _check_sessions(self, connection):
        sessions = defaultdict(list)
        for row in connection.execute(text("SELECT * FROM entries ORDER BY session_id, seq")):
            sessions[row.session_id].append(row)
            self._journals[row.run_id].append(Entry.FromString(row.data))
        for session, rows in sessions.items():
            self._require([row.seq for row in rows] == list(range(1, len(rows) + 1)), "a journal has a gap", session)
            self._require(all(a.epoch <= b.epoch for a, b in pairwise(rows)), "a journal's epoch goes back", session)
        for row in connection.execute(text("SELECT * FROM stale_writes")):
            self._require(False, "a stale host wrote", tuple(row))
        for session in connection.scalars(text("SELECT id FROM sessions WHERE active")):
            self._require(False, "a session never came to rest", session)

    def _check_run(self, run):
        once = len(self._of(run, "accepted")) == len(self._of(run, "ended")) == 1
        self._require(once and run.status >= pb.RUN_STATUS_COMPLETED, "a run did not end once", run.id)
        self._require(run.status != pb.RUN_STATUS_FAILED, "a run failed", run.error)
        if run.meeting or run.woken_by:
            return
        self._require(self._writes[run.input] <= 1, "a file was written twice", run.input)
        self._require(len(self._by_task[run.input]) == 1, "a task was run twice", run.input)
        parent = self.runs.get(run.parent)
        self._require(
            not run.parent or (parent and run.id in parent.children), "a child is unknown to its parent", run.id
        )
        calls = Counter(call.id for reply in self._of(run, "reply") for call in calls_of(reply))
        results = Counter(done.result.call_id for done in self._of(run, "tool_done"))
        self._require(not results - calls, "a tool call has two results", run.id)
        if run.agent == "boss":
            told = [self.runs[child].output in woken.input for child in run.children for woken in self._woken[child]]
            self._require(told == [True], "a result did not wake its parent once, whole", run.id)
        elif run.status == pb.RUN_STATUS_COMPLETED:
            self._require(self._writes[run.input] == bool(run.parent), "a write was lost", run.input)
            self._require(results == calls, "a tool call has no result", run.id)
            parts = [
                self.runs[child].output for child in sorted(run.children, key=lambda child: self.runs[child].input)
            ]
            whole = run.output.endswith(f"{run.input} is done: [{', '.join(['facts', *parts])}]")
            self._require(whole and len(parts) == (0 if run.parent else CHILDREN), "an answer is wrong", run.output)

    def _check_job(self, job):
        self._require(not job.error, "a client was given up on", job.error)
        if job.meeting:
            stored = self._meetings[job.meeting.id]
            self._require(job.meeting == stored, "a client was told another meeting", stored.id)
            whole = len(stored.turns) == self._turns[stored.id] == TURNS and stored.summary == stored.turns[-1].text
            self._require(whole, "a meeting lost or repeated a turn", stored.id)
            return
        run = job.accepted and self.runs.get(job.accepted.id)
        self._require(run, "an accepted run is missing", job.task)
        if run and job.manner != "cancel":
            self._require(run.status == pb.RUN_STATUS_COMPLETED, "a run was not completed", run.id)
        if run and job.manner == "watch":
            counts = Counter(kinds(job.events))
            told_once = [counts[kind] for kind in ("accepted", "tool_call", "tool_result", "child", "finished")]
            self._require(
                told_once == [1, 1 + CHILDREN, 1 + CHILDREN, CHILDREN, 1],
                "a client missed an event or got it twice",
                run.id,
            )
            self._require(job.events[-1].finished == run, "a client was told another ending", run.id)
            stored = "".join(map(text_of, self._of(run, "reply")))
            self._require(shown_text(job.events) == stored, "a client was left with other text", run.id)

    def _check_model(self, requests, thaws):
        furthest = {}
        for request in sorted(requests, key=lambda request: request.time):
            task, messages = task_of(request), request.messages
            if not task.startswith("job"):
                continue
            since = max(index for index, message in enumerate(messages) if message.role == "user")
            earlier = [message.text for message in messages[since:] if message.role == "assistant"]
            stored = [text_of(reply) for run in self._by_task[task] for reply in self._of(run, "reply")]
            self._require(
                self._by_task[task] and earlier == stored[: len(earlier)], "a model saw what the journal lacks", task
            )
            excused = any(0 <= request.time - thaw < _THAW_SECONDS for thaw in thaws)
            self._require(
                len(earlier) >= furthest.get(task, 0) or excused, "a finished model call was made again", task
            )
            self.repeated_calls += len(earlier) <= furthest.get(task, -1)
            furthest[task] = max(len(earlier), furthest.get(task, 0))
