"""The `files` group."""

import codecs
from typing import Annotated

from msgspec import Meta

from coterie import limits
from coterie.access import Action
from coterie.errors import invalid
from coterie.v1.files_pb2 import File
from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.tools.changes import as_staged
from coterie_runner.tools.tool import tool
from coterie_runner.turn import Turn

_LISTED = 300
# Leaves room for the note on how to go on.
_PART_BYTES = limits.TOOL_RESULT_BYTES - 4 * limits.KB


@tool(idempotent=True, only_reads=True)
async def files_list(
    turn: Turn,
    call: ToolCall,
    path: Annotated[str, Meta(description="A folder, such as knowledge/. Leave it out to list everything.")] = "",
    after: Annotated[str, Meta(description="Go on after this path.")] = "",
) -> str:
    """List your files, with their sizes. Reference material is under knowledge/."""
    if not after.isprintable():
        raise invalid("`after` must be a path from an earlier list")
    files = await turn.equipment.workspace.files.below(turn.who, turn.agent, path, after, _LISTED + 1)
    lines: list[str] = []
    size = 0
    for index, file in enumerate(files):
        if index == _LISTED or size > _PART_BYTES:
            lines.append(f"[There are more. Call files_list again with after={files[index - 1].path!r}.]")
            break
        turn.touch(file)
        lines.append(f"{file.path} ({limits.size(file.size)})")
        size += len(lines[-1].encode()) + 1
    return "\n".join(lines) or "There are no files here."


@tool(idempotent=True, only_reads=True)
async def files_read(
    turn: Turn,
    call: ToolCall,
    path: Annotated[str, Meta(description="As files_list shows it, such as knowledge/plan.md.")],
    offset: Annotated[int, Meta(ge=0, description="The byte to start from.")] = 0,
) -> str:
    """Read a text file. A long one comes in parts."""
    files = turn.equipment.workspace.files
    file = as_staged(turn, await files.current(turn.who, turn.agent, Action.READ, path))
    if not file.digest:
        raise await files.absence(turn.who, turn.agent, path)
    turn.touch(file)
    return await part_of(turn, file, offset)


async def part_of(turn: Turn, file: File, offset: int) -> str:
    if offset >= file.size:
        return f"[{file.path} has {file.size} bytes, and nothing from offset {offset} on.]"
    data = await turn.equipment.workspace.files.read(file, offset, _PART_BYTES)
    if b"\0" in data:
        raise invalid(f"{file.path} is not a UTF-8 text file, so it cannot be read")
    end = offset + len(data)
    text, used = codecs.utf_8_decode(data, "replace", end == file.size)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if end == file.size:
        return text
    cut = offset + used
    return f"{text}\n[Cut at byte {cut} of {file.size}. To read on, call files_read with offset={cut}.]"
