"""The tools of the `files` group that change files, and the one that ends a person's setup."""

from typing import Annotated

from msgspec import Meta

from coterie import limits, paths
from coterie.access import Action
from coterie.errors import invalid, not_found
from coterie.v1.files_pb2 import File
from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.tools.changes import Plan, as_staged, change
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

Path = Annotated[str, Meta(description="From workspace/ for the shared workspace. A bare name is in your home one.")]


async def _stored(turn: Turn, path: str) -> File:
    file = await turn.equipment.workspace.files.current(turn.who, turn.agent, Action.WRITE, path)
    turn.touch(file)
    # A test run makes no copy of the setup.
    if turn.state.run.test and turn.notes and turn.notes.new_setup.path == file.path:
        return turn.notes.new_setup
    return file


async def _existing(turn: Turn, path: str) -> tuple[File, File]:
    """What is stored, and what this run sees."""
    stored = await _stored(turn, path)
    if not (seen := as_staged(turn, stored)).digest:
        raise not_found(f"there is no file {stored.path}")
    return stored, seen


async def _with_content(turn: Turn, stored: File, content: str) -> Plan:
    data = content.encode()
    if len(data) > limits.EDITABLE_BYTES:
        raise invalid(f"a tool may write files of {limits.size(limits.EDITABLE_BYTES)} at most")
    return turn.agent.id, [(stored, await turn.equipment.workspace.files.store(stored.path, data))]


@tool(idempotent=True, changes=True)
async def files_write(turn: Turn, call: ToolCall, path: Path, content: str) -> Outcome:
    """Create a text file, or replace all of one."""

    async def plan() -> Plan:
        return await _with_content(turn, await _stored(turn, path), content)

    return await change(turn, call, plan)


@tool(idempotent=True, changes=True)
async def files_edit(
    turn: Turn,
    call: ToolCall,
    path: Path,
    old: Annotated[str, Meta(min_length=1, description="The exact text to replace. It must occur once.")],
    new: str,
    replace_all: bool = False,
) -> Outcome:
    """Replace a passage in a text file."""

    async def plan() -> Plan:
        # Whether a passage occurs tells what the file holds.
        turn.require_tool("files_read")
        stored, seen = await _existing(turn, path)
        if seen.size > limits.EDITABLE_BYTES:
            raise invalid(f"{seen.path} is larger than {limits.size(limits.EDITABLE_BYTES)}, the most for an edit")
        try:
            text = (await turn.equipment.workspace.files.read(seen, 0, seen.size)).decode()
        except UnicodeDecodeError:
            raise invalid(f"{seen.path} is not a UTF-8 text file") from None
        # files_read shows plain line ends, and the file keeps its own.
        before, after = old, new
        if "\r\n" in text and ("\n" not in old or old not in text):
            before, after = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        if (count := text.count(before)) != 1 and not (count and replace_all):
            raise invalid(f"`old` occurs {count} times in {seen.path}; give a passage that occurs exactly once")
        if len(text) + count * (len(after) - len(before)) > limits.EDITABLE_BYTES:
            raise invalid(f"the result would be larger than {limits.size(limits.EDITABLE_BYTES)}")
        return await _with_content(turn, stored, text.replace(before, after))

    return await change(turn, call, plan)


@tool(idempotent=True, changes=True)
async def files_move(turn: Turn, call: ToolCall, path: Path, to: str) -> Outcome:
    """Move or rename a file. It does not replace another."""

    async def plan() -> Plan:
        (source, seen), target = await _existing(turn, path), await _stored(turn, to)
        if as_staged(turn, target).digest:
            raise invalid(f"{target.path} exists; delete it first, or choose another name")
        moved = File(path=target.path, digest=seen.digest, size=seen.size)
        await turn.equipment.workspace.files.check(moved)
        return turn.agent.id, [(target, moved), (source, File(path=source.path))]

    return await change(turn, call, plan)


async def _deletion(turn: Turn, path: str) -> Plan:
    stored, _ = await _existing(turn, path)
    return turn.agent.id, [(stored, File(path=stored.path))]


@tool(idempotent=True, changes=True)
async def files_delete(turn: Turn, call: ToolCall, path: Path) -> Outcome:
    """Delete a file."""
    return await change(turn, call, lambda: _deletion(turn, path))


def _while_pending(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    return offer if turn.notes and turn.notes.setup_pending else None


@tool(idempotent=True, changes=True, tailor=_while_pending)
async def setup_complete(turn: Turn, call: ToolCall) -> Outcome:
    """Call this once the person has been through user-setup.md. When they approve, it stops being loaded."""
    return await change(turn, call, lambda: _deletion(turn, paths.own_setup(turn.user.name)))
