"""The `memory` group. What an agent saves or forgets is always a proposal."""

from typing import Annotated, Literal

from msgspec import Meta

from coterie import access, memory
from coterie.access import Action
from coterie.errors import not_found
from coterie.v1.files_pb2 import File
from coterie.v1.memory_pb2 import MEMORY_SCOPE_AGENT, MEMORY_SCOPE_PERSONAL, MemoryScope
from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.tools.changes import Plan, as_staged, change
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

Scope = Annotated[
    Literal["personal", "agent", "organization"],
    Meta(description="personal: this person alone sees it. agent: all who use you do. organization: every agent does."),
]
_SCOPES = {word: MemoryScope.ValueType(scope) for scope, word in memory.SCOPES.items()}


def _scope(turn: Turn, word: str | None) -> MemoryScope.ValueType:
    return _SCOPES[word] if word else MEMORY_SCOPE_AGENT if turn.state.run.as_agent else MEMORY_SCOPE_PERSONAL


@tool(idempotent=True, changes=True)
async def memory_save(turn: Turn, call: ToolCall, key: str, text: str, scope: Scope = "") -> Outcome:  # type: ignore[assignment]
    """Suggest something to remember in later conversations, under a short key. The same key replaces it."""
    workspace, tier = turn.equipment.workspace, _scope(turn, scope)

    async def plan() -> Plan:
        owner, stored = await workspace.notes.entry(turn.who, turn.agent, tier, key)
        return owner, [(stored, await workspace.files.store(stored.path, memory.content_of(text)))]

    return await change(turn, call, plan, tier)


@tool(idempotent=True, changes=True)
async def memory_forget(turn: Turn, call: ToolCall, key: str, scope: Scope = "") -> Outcome:  # type: ignore[assignment]
    """Suggest that an entry of memory be removed."""
    tier = _scope(turn, scope)

    async def plan() -> Plan:
        owner, stored = await turn.equipment.workspace.notes.entry(turn.who, turn.agent, tier, key)
        if not as_staged(turn, stored).digest:
            raise not_found(f"there is no {stored.path}")
        return owner, [(stored, File(path=stored.path))]

    return await change(turn, call, plan, tier)


@tool(idempotent=True)
async def memory_read(turn: Turn, call: ToolCall, key: str, scope: Scope = "") -> Outcome:  # type: ignore[assignment]
    """Read an entry of memory whole. Without a scope, every tier is looked in."""
    workspace = turn.equipment.workspace
    readable = [s for s in _SCOPES.values() if access.decide_memory(turn.who, turn.agent, s, Action.RECALL)]
    found = []
    for tier in [_SCOPES[scope]] if scope else readable:
        if (file := (await workspace.notes.entry(turn.who, turn.agent, tier, key))[1]).digest:
            turn.touch(file)
            found.append(f"{file.path}:\n{(await workspace.files.read(file, 0, file.size)).decode()}")
    if not found:
        raise not_found("nothing is remembered under that key; the prompt lists the keys")
    return Outcome("\n\n".join(found))
