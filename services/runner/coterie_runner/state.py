"""A session's state as a pure function of its journal."""

from collections.abc import Iterable

from coterie.internal.v1 import journal_pb2 as pb
from coterie.internal.v1.journal_pb2 import Entry, Message, Reply
from coterie.v1 import runs_pb2
from coterie.v1.runs_pb2 import Run, ToolCall, ToolResult, Usage

OUTCOME_UNKNOWN = "This call was interrupted after it had started, so its outcome is unknown."


def text_of(reply: Reply) -> str:
    return "".join(part.text for part in reply.parts)


def calls_of(reply: Reply) -> list[ToolCall]:
    return [part.call for part in reply.parts if part.HasField("call")]


def has_ended(run: Run) -> bool:
    return run.status >= runs_pb2.RUN_STATUS_COMPLETED


def add_usage(total: Usage, more: Usage) -> None:
    """One unknown cost makes the sum unknown."""
    total.input_tokens += more.input_tokens
    total.output_tokens += more.output_tokens
    total.cache_read_tokens += more.cache_read_tokens
    total.cache_write_tokens += more.cache_write_tokens
    total.estimated |= more.estimated
    if total.HasField("cost_usd") and more.HasField("cost_usd"):
        total.cost_usd += more.cost_usd
    else:
        total.ClearField("cost_usd")


class RunState:
    def __init__(self, accepted: Entry) -> None:
        self.run = Run()
        self.run.CopyFrom(accepted.accepted.run)
        self.id = self.run.id
        self.chain = accepted.accepted.chain
        self.entries: list[Entry] = []
        self.started = False
        self.steps = 0
        self.pauses = 0
        self.reply: Reply | None = None
        # The calls of the last reply, until all have their results.
        self.calls: list[ToolCall] = []
        self.results: dict[str, ToolResult] = {}
        self.children: dict[str, str] = {}
        self.stopping: pb.Stopping | None = None

    @property
    def ended(self) -> bool:
        return has_ended(self.run)

    @property
    def waiting(self) -> bool:
        return self.run.status == runs_pb2.RUN_STATUS_WAITING

    def open_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if call.id not in self.results]

    def spend(self, usage: Usage) -> None:
        add_usage(self.run.usage, usage)
        add_usage(self.run.tree_usage, usage)


class SessionState:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        """The entries may begin anywhere before the run that made the last checkpoint."""
        self.seq = 0
        # Where a later load may begin.
        self.start_seq = 1
        self.messages: list[Message] = []
        # The index in `messages` of the input of the run that is under way.
        self.input_at = 0
        self.size = 0
        # The runs that have not ended, in the order in which they will be answered.
        self.runs: dict[str, RunState] = {}
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> RunState | None:
        self.seq = entry.seq
        kind = entry.WhichOneof("kind")
        if kind == "accepted":
            self.runs[entry.run] = RunState(entry)
        if (state := self.runs.get(entry.run)) is None:
            return None
        state.entries.append(entry)
        match kind:
            case "started":
                state.started, state.run.status = True, runs_pb2.RUN_STATUS_RUNNING
                self.input_at = len(self.messages)
                self._say(Message(user=state.run.input))
            case "reply":
                self._replied(state, entry.reply)
            case "child":
                state.children[entry.child.call_id] = entry.child.run
                state.run.children.append(entry.child.run)
                self._review_calls(state)
            case "tool_done":
                state.results[entry.tool_done.result.call_id] = entry.tool_done.result
                if entry.tool_done.HasField("child_usage"):
                    add_usage(state.run.tree_usage, entry.tool_done.child_usage)
                self._review_calls(state)
            case "checkpoint":
                self.messages, self.input_at = list(entry.checkpoint.messages), entry.checkpoint.input_at
                self.size, self.start_seq = entry.checkpoint.ByteSize(), state.entries[0].seq
            case "stopping":
                state.stopping = entry.stopping
            case "ended":
                self._ended(state, entry)
        if kind in ("reply", "checkpoint", "notice", "ended") and (body := getattr(entry, kind)).HasField("usage"):
            state.spend(body.usage)
        return state

    def _say(self, message: Message) -> None:
        self.messages.append(message)
        self.size += message.ByteSize()

    def _replied(self, state: RunState, reply: Reply) -> None:
        continued = state.reply is not None and state.reply.stop == pb.STOP_PAUSE
        state.run.output = (state.run.output if continued else "") + text_of(reply)
        state.run.model = f"{reply.provider}/{reply.model}"
        state.steps += 1
        state.pauses = state.pauses + 1 if reply.stop == pb.STOP_PAUSE else 0
        state.reply, state.calls = reply, calls_of(reply)
        self._say(Message(reply=reply))

    def _review_calls(self, state: RunState) -> None:
        unanswered = state.open_calls()
        waits = bool(unanswered) and all(call.id in state.children for call in unanswered)
        state.run.status = runs_pb2.RUN_STATUS_WAITING if waits else runs_pb2.RUN_STATUS_RUNNING
        if not unanswered:
            self._close_calls(state)

    def _close_calls(self, state: RunState) -> None:
        """The one place where results join the conversation, so that every call has one, in its order."""
        for call in state.calls:
            unknown = ToolResult(call_id=call.id, name=call.name, text=OUTCOME_UNKNOWN, is_error=True)
            self._say(Message(result=state.results.get(call.id, unknown)))
        state.calls, state.results, state.children = [], {}, {}

    def _ended(self, state: RunState, entry: Entry) -> None:
        ended, run = entry.ended, state.run
        self._close_calls(state)
        if ended.partial:
            run.output = ended.partial
            self._say(Message(reply=Reply(parts=[pb.Part(text=ended.partial)], stop=pb.STOP_DONE)))
        if ended.error:
            run.error = ended.error
        run.status = ended.status
        run.truncated = not ended.error and state.reply is not None and state.reply.stop == pb.STOP_LENGTH
        run.ended_at.FromMicroseconds(entry.time)
        del self.runs[state.id]


def replay(entries: Iterable[Entry]) -> RunState:
    """The state of one run from its own entries."""
    session = SessionState()
    state = None
    for entry in entries:
        state = session.apply(entry)
    assert state is not None
    return state
