"""The rows of workspace files and of memory, with their versions. Callers check rights first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, or_, select, update

from coterie import limits, paths, times
from coterie.errors import Code, CoterieError
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.storage.database import Database, in_lists, starts_with
from coterie.storage.schema import files, versions
from coterie.v1.files_pb2 import File, FileVersion

_FILE = select(files.c.path, files.c.size, files.c.digest)
_AT = (files.c.owner == bindparam("of"), files.c.path == bindparam("at"))
_ONE = _FILE.where(*_AT)
_HISTORY = (versions.c.owner == bindparam("of"), versions.c.path == bindparam("at"))
_LAST_VERSION = select(func.coalesce(func.max(versions.c.version), 0)).where(*_HISTORY)
_APPLIED_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class SharedFile:
    file: File
    applied: str | None

    @property
    def changed(self) -> bool:
        """Someone wrote it since `apply` did, or `apply` never did."""
        return self.file.digest != self.applied


def conflict(path: str) -> CoterieError:
    return CoterieError(Code.ABORTED, f"conflict: {path} has changed in the meantime, so nothing was written")


def _full(message: str) -> CoterieError:
    return CoterieError(Code.FAILED_PRECONDITION, message)


def erase(connection: Connection, owner: str) -> None:
    for table in (files, versions):
        connection.execute(delete(table).where(table.c.owner == owner))


def _check_room(connection: Connection, owner: str, file: File, is_new: bool) -> None:
    path, mine = file.path, files.c.owner == owner

    def count(*where: ColumnElement[bool]) -> int:
        return connection.execute(select(func.count()).where(mine, *where)).scalar_one()

    if path.startswith("memory/"):
        if is_new and count() >= limits.MEMORIES_PER_TIER:
            raise _full(f"a tier of memory holds {limits.MEMORIES_PER_TIER} entries; remove one first")
        return
    space = paths.space_of(path)
    if is_new:
        in_the_way = or_(files.c.path.in_(paths.parents(path)), starts_with(files.c.path, path + "/"))
        if other := connection.scalar(select(files.c.path).where(mine, in_the_way).limit(1)):
            raise _full(paths.clash(path, other))
        if count(starts_with(files.c.path, space + "/")) >= limits.FILES_PER_AGENT:
            raise _full(f"a workspace holds {limits.FILES_PER_AGENT} files; remove one first")
    if paths.is_context(path):
        others = (starts_with(files.c.path, space + "/context/"), files.c.path != path)
        if (
            file.size + (connection.scalar(select(func.sum(files.c.size)).where(mine, *others)) or 0)
            > limits.CONTEXT_BYTES
        ):
            raise _full(f"{space}/context/ may hold {limits.size(limits.CONTEXT_BYTES)}")


class WorkspaceFiles:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.insert(files).on_conflict_do_nothing().returning(files.c.path)

    async def get(self, owner: str, path: str) -> File | None:
        row = await self._database.read(lambda c: c.execute(_ONE, {"of": owner, "at": path}).first())
        return File(**row._mapping) if row else None

    async def below(self, owner: str, folder: str, after: str, limit: int) -> list[File]:
        query = (
            _FILE.where(files.c.owner == owner, starts_with(files.c.path, folder + "/"), files.c.path > after)
            .order_by(files.c.path)
            .limit(limit)
        )
        return [File(**row._mapping) for row in await self._database.read(lambda c: c.execute(query).all())]

    async def owning_any(self, owners: Sequence[str]) -> set[str]:
        def query(connection: Connection) -> set[str]:
            queries = (select(files.c.owner).where(files.c.owner.in_(some)).distinct() for some in in_lists(owners))
            return {owner for each in queries for owner in connection.scalars(each)}

        return await self._database.read(query)

    async def versions(self, owner: str, path: str, before: int, limit: int) -> list[FileVersion]:
        """The newest first. A `before` of 0 starts at the newest."""
        query = select(versions.c.data).where(*_HISTORY).order_by(versions.c.version.desc()).limit(limit)
        query = query.where(versions.c.version < before) if before else query
        rows = await self._database.read(lambda c: c.scalars(query, {"of": owner, "at": path}).all())
        return [FileVersion.FromString(data) for data in rows]

    def edit(self, connection: Connection, owner: str, edits: Iterable[FileEdit], author: str) -> None:
        """Raises ABORTED if a file is not what its edit starts from. The caller's transaction must then roll back."""
        # Deletions first, so that a file can become a folder of the same name.
        for edit in sorted(edits, key=lambda edit: (bool(edit.new.digest), edit.new.path)):
            digest = self._lock(connection, owner, edit.new.path)
            if edit.HasField("base") and digest != edit.base.digest:
                raise conflict(edit.new.path)
            if edit.new.digest:
                _check_room(connection, owner, edit.new, is_new=not digest)
            self._replace(connection, owner, digest, edit.new, author)

    def _lock(self, connection: Connection, owner: str, path: str) -> str:
        row = connection.execute(_ONE.with_for_update(), {"of": owner, "at": path}).first()
        return row.digest if row else ""

    def _replace(self, connection: Connection, owner: str, old_digest: str, new: File, author: str) -> None:
        if old_digest == new.digest:
            return
        place, content = {"of": owner, "at": new.path}, {"digest": new.digest, "size": new.size}
        if not new.digest:
            connection.execute(delete(files).where(*_AT), place)
        elif old_digest:
            connection.execute(update(files).where(*_AT), place | content)
        elif not connection.execute(self._insert, {"owner": owner, "path": new.path, **content}).first():
            raise conflict(new.path)
        number = connection.execute(_LAST_VERSION, place).scalar_one() + 1
        data = FileVersion(version=number, file=new, author=author, created_at=times.now()).SerializeToString()
        connection.execute(versions.insert(), {"owner": owner, "path": new.path, "version": number, "data": data})

    async def shared(self, agent_ids: Sequence[str]) -> dict[str, dict[str, SharedFile]]:
        """Each agent's files under workspace/, by path."""

        def query(connection: Connection) -> dict[str, dict[str, SharedFile]]:
            found: dict[str, dict[str, SharedFile]] = {agent_id: {} for agent_id in agent_ids}
            for some in in_lists(agent_ids):
                rows = select(files).where(files.c.owner.in_(some), starts_with(files.c.path, "workspace/"))
                for row in connection.execute(rows):
                    file = File(path=row.path, size=row.size, digest=row.digest)
                    found[row.owner][row.path] = SharedFile(file, row.applied)
            return found

        return await self._database.read(query)

    async def apply(self, edits: Sequence[tuple[str, FileEdit]], author: str) -> None:
        """Makes (agent id, edit) for `apply`, sparing any file that changed since the plan was made."""

        def change(connection: Connection, some: Sequence[tuple[str, FileEdit]]) -> None:
            for owner, edit in some:
                if self._lock(connection, owner, edit.new.path) == edit.base.digest:
                    self._replace(connection, owner, edit.base.digest, edit.new, author)
                    connection.execute(
                        update(files).where(*_AT), {"of": owner, "at": edit.new.path, "applied": edit.new.digest}
                    )

        for start in range(0, len(edits), _APPLIED_AT_ONCE):
            await self._database.write(partial(change, some=edits[start : start + _APPLIED_AT_ONCE]))
