"""Shows a run as it happens: its answer on standard output, and its steps on standard error."""

import os
import stat
import sys

import click

from coterie import limits
from coterie.names import words
from coterie.v1.proposals_pb2 import PROPOSAL_KIND_CALL, PROPOSAL_STATUS_PENDING, PROPOSAL_STATUS_TEST, Proposal
from coterie.v1.runs_pb2 import Run, RunEvent, RunStatus, Usage
from coterie_app.cli.output import one_line, printable


def status_of(run: Run) -> str:
    return words(RunStatus.DESCRIPTOR)[run.status]


def describe_usage(usage: Usage) -> str:
    about = "about " if usage.estimated else ""
    cost = f"{about}${usage.cost_usd:.4f}" if usage.HasField("cost_usd") else "cost unknown"
    return f"{about}{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {cost}"


def describe_proposal(proposal: Proposal) -> str:
    if proposal.status == PROPOSAL_STATUS_TEST:
        return f"* a real run would have done this:\n{proposal.diff.rstrip()}"
    if proposal.status != PROPOSAL_STATUS_PENDING:
        return f"* changed {proposal.path}; `coterie proposals undo {proposal.id}` takes that back"
    waits = f"{proposal.diff}* the run waits" if proposal.kind == PROPOSAL_KIND_CALL else f"* staged {proposal.path}"
    return f"{waits}: coterie proposals show|approve|reject {proposal.id}"


class LiveView:
    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        # Nobody watches a file, so it gets only text that will not be taken back.
        self._holds_back = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self._names = {"": ""}
        self._depths = {"": 0}
        # The current message, and how much of it or of a discarded attempt is on the screen.
        self._message = ""
        self._written = ""
        self._mid_line = False

    def step(self, text: str, run: str = "") -> None:
        if self._mid_line and self._is_terminal:
            self._write("\n")
        name = self._names.get(run, "")
        line = f"{'  ' * self._depths.get(run, 1)}{name}{': ' if name else ''}{text}"
        click.secho(printable(line), dim=True, err=True)

    def _write(self, text: str) -> None:
        if text:
            sys.stdout.write(printable(text) if self._is_terminal else text)
            sys.stdout.flush()
            self._mid_line = not text.endswith("\n")

    def _flush(self, *, final: bool) -> None:
        """A retry that repeats what is on the screen just goes on from there."""
        if not final and (self._holds_back or self._written.startswith(self._message)):
            return
        if not self._message.startswith(self._written):
            self._write("\n[The text above came from an attempt that failed. Discard it.]\n")
            self._written = ""
        self._write(self._message[len(self._written) :])
        self._written = self._message
        if final:
            self._write("\n" if self._mid_line else "")
            self._message = self._written = ""

    def show(self, event: RunEvent) -> None:
        kind, run = event.WhichOneof("kind"), event.run
        if kind == "accepted" and run:
            self._names[run] = event.accepted.agent
        elif kind == "text" and not run:
            self._message += event.text
            self._flush(final=False)
        elif kind == "discard" and not run:
            self._message = ""
        elif kind in ("message_end", "finished") and not run:
            self._flush(final=True)
        elif kind == "tool_call":
            self.step(f"> {one_line(event.tool_call.name)} {one_line(event.tool_call.arguments, 100)}", run)
        elif kind == "tool_result":
            result = event.tool_result
            outcome = one_line(result.text, 120) if result.is_error else limits.size(len(result.text.encode()))
            self.step(f"< {one_line(result.name)}: {outcome}", run)
        elif event.child.meeting:
            self.step(f"convened a meeting: coterie meetings watch {event.child.meeting}", run)
        elif kind == "child":
            self._names[event.child.run] = event.child.agent
            self._depths[event.child.run] = self._depths.get(run, 1) + 1
            self.step(f"started (run {event.child.run})", event.child.run)
        elif kind == "proposal":
            self.step(describe_proposal(event.proposal), run)
        elif kind == "notice":
            self.step(f"! {event.notice}", run)
        elif kind == "finished":
            self.step(
                f"{status_of(event.finished)}: {one_line(event.finished.error or event.finished.output, 100)}", run
            )
