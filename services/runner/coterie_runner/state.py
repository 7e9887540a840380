"""A session's state as a pure function of its journal."""

from collections.abc import Iterable

from coterie.internal.v1 import journal_pb2 as pb
from coterie.internal.v1.changes_pb2 import StoredProposal
from coterie.internal.v1.journal_pb2 import Entry, Message, Reply
from coterie.runs import add_usage, is_final, tokens
from coterie.v1 import runs_pb2
from coterie.v1.proposals_pb2 import PROPOSAL_STATUS_APPLIED, Proposal
from coterie.v1.runs_pb2 import Run, ToolCall, ToolResult, Usage

OUTCOME_UNKNOWN = "This call was interrupted after it had started, so its outcome is unknown."


_LISTED_PROPOSALS = 100
_TOO_LONG = "(The person sent a message that was too long for you to read.)"
# About what a model charges for an image, in bytes of text.
_IMAGE_WEIGHT = 5000


def weight(message: Message) -> int:
    """How much of a context window a message takes, in bytes of text."""
    return len(message.user) + _IMAGE_WEIGHT * len(message.images) if message.images else message.ByteSize()


def text_of(reply: Reply) -> str:
    return "".join(part.text for part in reply.parts)


def calls_of(reply: Reply) -> list[ToolCall]:
    return [part.call for part in reply.parts if part.HasField("call")]


class RunState:
    def __init__(self, accepted: Entry) -> None:
        self.run = Run()
        self.run.CopyFrom(accepted.accepted.run)
        self.id = self.run.id
        self.accepted = accepted.accepted
        self.chain = accepted.accepted.chain
        self.user_id = accepted.accepted.user_id
        self.entries: list[Entry] = []
        self.started = False
        self.steps = 0
        self.pauses = 0
        self.reply: Reply | None = None
        # The calls of the last reply, until all have their results.
        self.calls: list[ToolCall] = []
        self.results: dict[str, ToolResult] = {}
        self.children: dict[str, runs_pb2.Child] = {}
        # The proposal of each call that has asked for approval, and the calls that got it.
        self.asked: dict[str, str] = {}
        self.approved: set[str] = set()
        # By path, the edits that this run has staged.
        self.staged: dict[str, StoredProposal] = {}
        # An emergency stop holds it.
        self.held = False
        self.stopping: pb.Stopping | None = None

    @property
    def ended(self) -> bool:
        return is_final(self.run.status)

    @property
    def waiting(self) -> bool:
        return self.run.status == runs_pb2.RUN_STATUS_WAITING

    def open_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if call.id not in self.results]

    def is_blocked(self, call: ToolCall) -> bool:
        return call.id in self.children or (call.id in self.asked and call.id not in self.approved)

    @property
    def allowance(self) -> int | None:
        """What is left of the tokens that a meeting gave it, or gave the run above it."""
        return self.accepted.allowance - tokens(self.run.tree_usage) if self.accepted.HasField("allowance") else None

    def note(self, proposals: Iterable[Proposal]) -> None:
        room = max(_LISTED_PROPOSALS - len(self.run.proposals), 0)
        self.run.proposals.extend(list(proposals)[:room])

    def stage(self, stored: StoredProposal) -> None:
        replaced = set(stored.replaces)
        self.staged = {path: p for path, p in self.staged.items() if p.proposal.id not in replaced}
        for index in reversed([i for i, proposal in enumerate(self.run.proposals) if proposal.id in replaced]):
            del self.run.proposals[index]
        if stored.proposal.status != PROPOSAL_STATUS_APPLIED:
            self.staged |= {edit.new.path: stored for edit in stored.edits}
        self.note([stored.proposal] if stored.edits or stored.proposal.diff else [])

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
        # Personal files, context or memory have been shown to the model.
        self.personal_data = False
        # The agent of each run that it has delegated since `start_seq`.
        self.children: dict[str, str] = {}
        # Every run since `start_seq`.
        self.accepted: set[str] = set()
        # The runs that have not ended, in the order in which they will be answered.
        self.runs: dict[str, RunState] = {}
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> RunState | None:
        self.seq = entry.seq
        kind = entry.WhichOneof("kind")
        if kind == "accepted":
            self.runs[entry.run] = RunState(entry)
            self.accepted.add(entry.run)
        if (state := self.runs.get(entry.run)) is None:
            return None
        state.entries.append(entry)
        match kind:
            case "started":
                state.started, state.run.status = True, runs_pb2.RUN_STATUS_RUNNING
                self.input_at = len(self.messages)
                self._say(
                    Message(user=state.run.input + state.accepted.attached.text, images=state.accepted.attached.images)
                )
                self.personal_data |= state.run.saw_personal_data
            case "reply":
                self._replied(state, entry.reply)
            case "child":
                self._delegated(state, entry.child)
            case "asked":
                state.asked[entry.asked.call_id] = entry.asked.proposal.id
                proposal = entry.asked.proposal
                state.note(
                    [
                        Proposal(
                            id=proposal.id,
                            agent=proposal.agent,
                            path=proposal.path,
                            kind=proposal.kind,
                            status=proposal.status,
                        )
                    ]
                )
            case "approved":
                state.approved.add(entry.approved.call_id)
            case "tool_done":
                self._answered(state, entry.tool_done)
            case "notice":
                state.run.warnings.extend([entry.notice.text] * entry.notice.warning)
                state.held = entry.notice.held if entry.notice.HasField("held") else state.held
            case "checkpoint":
                self.messages, self.input_at = list(entry.checkpoint.messages), entry.checkpoint.input_at
                self.size, self.start_seq = sum(map(weight, self.messages)), state.entries[0].seq
                self.personal_data |= entry.checkpoint.personal_data
            case "stopping":
                state.stopping = entry.stopping
            case "ended":
                self._ended(state, entry)
        if kind in ("child", "asked", "approved", "tool_done", "notice"):
            self._review_calls(state)
        if kind in ("reply", "checkpoint", "notice", "ended") and (body := getattr(entry, kind)).HasField("usage"):
            state.spend(body.usage)
        return state

    def _say(self, message: Message) -> None:
        self.messages.append(message)
        self.size += weight(message)

    def _replied(self, state: RunState, reply: Reply) -> None:
        continued = state.reply is not None and state.reply.stop == pb.STOP_PAUSE
        state.run.output = (state.run.output if continued else "") + text_of(reply)
        state.run.model = f"{reply.provider}/{reply.model}"
        state.steps += 1
        state.pauses = state.pauses + 1 if reply.stop == pb.STOP_PAUSE else 0
        state.reply, state.calls = reply, calls_of(reply)
        self.personal_data |= reply.personal_data
        self._say(Message(reply=reply))

    def _delegated(self, state: RunState, child: runs_pb2.Child) -> None:
        run, state.children[child.call_id] = state.run, child
        if child.meeting:
            return run.meetings.append(child.meeting)
        run.children.append(child.run)
        self.children[child.run] = child.agent
        if child.background:
            run.background.append(child.run)
        return None

    def _answered(self, state: RunState, done: pb.ToolDone) -> None:
        state.results[done.result.call_id] = done.result
        self.personal_data |= done.personal_data
        if done.HasField("child_usage"):
            add_usage(state.run.tree_usage, done.child_usage)
        if done.HasField("proposal"):
            state.stage(done.proposal)
        state.note(done.child_proposals)
        state.run.files.extend(done.marks.files)
        if done.marks.HasField("move"):
            state.run.move.MergeFrom(done.marks.move)

    def _review_calls(self, state: RunState) -> None:
        unanswered = state.open_calls()
        # A delegation without a child is in line behind those that have one.
        busy = any(not state.is_blocked(call) and call.name != "delegate" for call in unanswered)
        waits = state.held or (any(map(state.is_blocked, unanswered)) and not busy)
        state.run.status = runs_pb2.RUN_STATUS_WAITING if waits else runs_pb2.RUN_STATUS_RUNNING
        if not unanswered:
            self._close_calls(state)

    def _close_calls(self, state: RunState) -> None:
        """The one place where results join the conversation, so that every call has one, in its order."""
        for call in state.calls:
            unknown = ToolResult(call_id=call.id, name=call.name, text=OUTCOME_UNKNOWN, is_error=True)
            self._say(Message(result=state.results.get(call.id, unknown)))
        state.calls, state.results, state.children, state.asked, state.approved = [], {}, {}, {}, set()

    def _ended(self, state: RunState, entry: Entry) -> None:
        ended, run = entry.ended, state.run
        self._close_calls(state)
        if ended.partial:
            run.output = ended.partial
            self._say(Message(reply=Reply(parts=[pb.Part(text=ended.partial)], stop=pb.STOP_DONE)))
        if ended.error:
            run.error = ended.error
        if state.stopping and state.stopping.too_long and state.reply is None:
            self.messages[self.input_at] = Message(user=_TOO_LONG)
            self.size = sum(map(weight, self.messages))
        run.status, run.over_budget = ended.status, bool(state.stopping and state.stopping.over_budget)
        run.saw_personal_data = state.started and self.personal_data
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
