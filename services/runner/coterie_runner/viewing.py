"""What a watcher has yet to see of a run. Watchers pull, so a slow one costs no memory."""

from bisect import bisect_right

from coterie import ids, limits
from coterie.internal.v1.journal_pb2 import Entry
from coterie.v1 import runs_pb2 as pb
from coterie_runner.state import RunState, calls_of, text_of

_UPDATE_BYTES = limits.MB


class Draft:
    """The text of the model call that is under way. It is live only."""

    __slots__ = ("_pieces", "attempt", "recorded")

    def __init__(self) -> None:
        self.attempt = ids.fresh()
        self._pieces: list[str] = []
        # Its outcome is in an entry that has not committed yet.
        self.recorded = False

    def add(self, piece: str) -> None:
        self._pieces.append(piece)

    @property
    def text(self) -> str:
        text = "".join(self._pieces)
        self._pieces = [text]
        return text


class Viewer:
    def __init__(self, state: RunState, cursor: pb.Cursor, detail: pb.Detail.ValueType) -> None:
        self._state = state
        self._seq, self._attempt, self._offset = cursor.seq, cursor.attempt, max(cursor.offset, 0)
        self.wants_text = detail != pb.DETAIL_OUTCOME
        self._wants_steps = detail not in (pb.DETAIL_OUTCOME, pb.DETAIL_TEXT)
        self._update = pb.Update()
        self.done = False

    def catch_up(self, committed: int, draft: Draft | None) -> pb.Update | None:
        """The next events, from the entries up to `committed` and then the draft. None if there are none."""
        update = self._update = pb.Update()
        entries = self._state.entries
        start = bisect_right(entries, self._seq, key=lambda entry: entry.seq)
        size = 0
        # A watcher who comes back after the end is told the end again.
        for entry in entries[min(start, len(entries) - 1) if self._state.ended else start :]:
            if entry.seq > committed:
                self._show_draft(draft)
                break
            self._show(entry, again=entry.seq <= self._seq)
            self._seq = entry.seq
            size += entry.ByteSize()
            # With steps, each entry gets a cursor of its own, so that other streams can be woven in between.
            if update.events and (self._wants_steps or size > _UPDATE_BYTES):
                break
        else:
            self._show_draft(draft)
        if not update.events:
            return None
        update.cursor.seq, update.cursor.attempt, update.cursor.offset = self._seq, self._attempt, self._offset
        return update

    def _show_draft(self, draft: Draft | None) -> None:
        if self.wants_text and not self.done:
            self._text(*((draft.attempt, draft.text) if draft else ("", "")))

    def _text(self, attempt: str, text: str) -> None:
        if not self.wants_text:
            return
        if attempt != self._attempt:
            if self._offset:
                self._update.events.add(discard=pb.Discard())
            self._attempt, self._offset = attempt, 0
        if len(text) > self._offset:
            self._update.events.add(text=text[self._offset :])
            self._offset = len(text)

    def _show(self, entry: Entry, again: bool) -> None:
        events = self._update.events
        match entry.WhichOneof("kind"):
            case "accepted":
                events.add(accepted=entry.accepted.run)
            case "reply":
                self._text(entry.reply.attempt, text_of(entry.reply))
                if self._offset:
                    events.add(message_end=pb.MessageEnd())
                self._attempt, self._offset = "", 0
                for call in calls_of(entry.reply) if self._wants_steps else ():
                    events.add(tool_call=call)
            case "child" if self._wants_steps:
                events.add(child=entry.child)
            case "asked":
                events.add(proposal=entry.asked.proposal)
            case "tool_done" if self._wants_steps:
                if entry.tool_done.proposal.edits or entry.tool_done.proposal.proposal.diff:
                    events.add(proposal=entry.tool_done.proposal.proposal)
                events.add(tool_result=entry.tool_done.result)
            case "notice":
                self._text("", "")
                if self._wants_steps:
                    events.add(notice=entry.notice.text)
            case "ended":
                if not again:
                    self._text(entry.ended.attempt, entry.ended.partial)
                events.add(finished=self._state.run)
                self.done = True
