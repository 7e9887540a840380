"""What a run starts out knowing, beyond its agent's own prompt: memory, and the person's context."""

from async_lru import alru_cache
from sqlalchemy import Connection, bindparam, select, union_all

from coterie import access, limits, memory, paths
from coterie.access import Action, AsAgent, Principal
from coterie.batching import Batched
from coterie.errors import Code, CoterieError
from coterie.fences import context_block, fenced
from coterie.internal.v1.changes_pb2 import FileEdit, Notes
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database
from coterie.storage.files import WorkspaceFiles
from coterie.storage.schema import files
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File
from coterie.v1.memory_pb2 import MEMORY_SCOPE_AGENT, MEMORY_SCOPE_ORGANIZATION, MEMORY_SCOPE_PERSONAL, MemoryScope

# (path, digest, size)
Row = tuple[str, str, int]
# The owners of three tiers, an agent's id, and a folder of context. Any may be empty.
Key = tuple[str, str, str, str, str]

_ORDER = (MEMORY_SCOPE_ORGANIZATION, MEMORY_SCOPE_AGENT, MEMORY_SCOPE_PERSONAL)
_INDEX_CHARS = 80
_NAMES = ("a", "b", "c", "agent", "folder")
_ROW = select(files.c.path, files.c.digest, files.c.size)
_ROWS = union_all(
    _ROW.where(files.c.owner.in_([bindparam(name) for name in _NAMES[:3]])),
    _ROW.where(
        files.c.owner == bindparam("agent"), files.c.path > bindparam("folder"), files.c.path < bindparam("end")
    ),
)


class NoteTaker:
    def __init__(self, database: Database, blobs: Blobs, rows: WorkspaceFiles) -> None:
        self._database = database
        self._blobs = blobs
        self._rows = rows
        self._read = Batched(self._read_all)
        self._tier_text = alru_cache(maxsize=1024)(self._write_tier)
        self._context_text = alru_cache(maxsize=128)(self._write_context)

    async def entry(self, who: Principal, agent: Agent, scope: MemoryScope.ValueType, key: str) -> tuple[str, File]:
        """The owner of a tier that the principal may read, and what it has under a key. The digest may be empty."""
        access.decide_memory(who, agent, scope, Action.RECALL).require()
        owner, path = memory.tier(scope, access.person(who), agent), memory.path_of(scope, key)
        return owner, await self._rows.get(owner, path) or File(path=path)

    async def of(self, who: Principal, agent: Agent, *, onboards: bool) -> Notes:
        """With `onboards`, someone who is new gets the agent's setup text. `keep_setup` makes it theirs."""
        user = access.person(who)
        # Personal memory goes only to agents that were given memory, as it follows the person from one to the next.
        wanted = [s for s in _ORDER if s != MEMORY_SCOPE_PERSONAL or access.decide_tool(agent, "memory", "use_tools")]
        scopes = [scope for scope in wanted if access.decide_memory(who, agent, scope, Action.RECALL)]
        folder = f"users/{user.name}/context/"
        has_context = not isinstance(who, AsAgent) and access.decide(who, agent, Action.READ, folder)
        a, b, c = (memory.tier(scope, user, agent) if scope in scopes else "" for scope in _ORDER)
        rows = sorted(await self._read((a, b, c, agent.id if has_context else "", folder)))
        notes, own_setup = Notes(), paths.own_setup(user.name)
        context = {row[0]: row for row in rows if row[0].startswith(folder) and (onboards or row[0] != own_setup)}
        if has_context and onboards and own_setup not in context:
            setup = (await self._blobs.manifest(agent.files_digest)).get(paths.SETUP) if agent.files_digest else None
            if setup and not await self._rows.versions(agent.id, own_setup, 0, 1):
                context[own_setup] = (own_setup, setup.digest, setup.size)
                notes.new_setup.CopyFrom(File(path=own_setup, digest=setup.digest, size=setup.size))
        parts = []
        for scope in scopes if rows else ():
            if tier := tuple(row for row in rows if row[0].startswith(memory.folder(scope))):
                parts.append(await self._tier_text(scope, tier))
                notes.personal |= scope == MEMORY_SCOPE_PERSONAL
        if context:
            parts.append(await self._context_text(tuple(sorted(context.values()))))
        notes.text = "\n\n".join(filter(None, parts))
        notes.personal |= bool(context) and not (len(context) == 1 and notes.HasField("new_setup"))
        notes.setup_pending = own_setup in context
        return notes

    async def keep_setup(self, agent: Agent, setup: File) -> None:
        edit = FileEdit(new=setup, base=File(path=setup.path))
        try:
            await self._database.write(
                lambda connection: self._rows.edit(connection, agent.id, [edit], agent.spec.name)
            )
        except CoterieError as error:
            # Another of the person's runs was first, or their context is full. The text is in the prompt either way.
            if error.code is Code.UNAVAILABLE:
                raise

    async def _read_all(self, keys: list[Key]) -> list[list[Row]]:
        def query(connection: Connection, key: Key) -> list[Row]:
            values = dict(zip(_NAMES, key, strict=True), end=key[-1][:-1] + "0")
            return [(path, digest, size) for path, digest, size in connection.execute(_ROWS, values)]

        found = await self._database.read(lambda connection: {key: query(connection, key) for key in set(keys)})
        return [found[key] for key in keys]

    async def _write_tier(self, scope: MemoryScope.ValueType, rows: tuple[Row, ...]) -> str:
        contents = await self._blobs.whole({digest for _, digest, _ in rows})
        entries = [(memory.key_of(path), contents[digest].decode()) for path, digest, _ in rows]
        if sum(size for _, _, size in rows) <= limits.WHOLE_TIER_BYTES:
            lines = [f"- {key}: " + text.replace("\n", "\n  ") for key, text in entries]
        else:
            lines = ["This is an index. memory_read gives an entry whole."]
            lines += (f"- {key}: {' '.join(text.split())[:_INDEX_CHARS]}" for key, text in entries)
        return fenced("memory", "\n".join(lines), scope=memory.SCOPES[scope])

    async def _write_context(self, rows: tuple[Row, ...]) -> str:
        contents = await self._blobs.whole({digest for _, digest, _ in rows})
        return "\n\n".join(filter(None, (context_block(path, contents[digest]) for path, digest, _ in rows)))
