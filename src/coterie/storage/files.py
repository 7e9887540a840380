"""The rows of workspace files. Callers check rights first."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, or_, select

from coterie import limits, paths
from coterie.errors import Code, CoterieError
from coterie.storage.database import Database, in_lists, starts_with
from coterie.storage.schema import files
from coterie.v1.files_pb2 import File

_FILE = select(files.c.path, files.c.size, files.c.digest)


@dataclass(frozen=True, slots=True)
class SharedFile:
    file: File
    applied: str | None

    @property
    def changed(self) -> bool:
        """Someone wrote it since `apply` did, or `apply` never did."""
        return self.file.digest != self.applied


class WorkspaceFiles:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, agent_id: str, path: str) -> File | None:
        query = _FILE.where(files.c.agent_id == agent_id, files.c.path == path)
        row = await self._database.read(lambda connection: connection.execute(query).first())
        return File(**row._mapping) if row else None

    async def below(self, agent_id: str, folder: str, after: str, limit: int) -> list[File]:
        query = (
            _FILE.where(files.c.agent_id == agent_id, starts_with(files.c.path, folder + "/"), files.c.path > after)
            .order_by(files.c.path)
            .limit(limit)
        )
        return [File(**row._mapping) for row in await self._database.read(lambda c: c.execute(query).all())]

    async def put(self, agent_id: str, file: File) -> None:
        mine = files.c.agent_id == agent_id
        in_the_way = or_(files.c.path.in_(paths.parents(file.path)), starts_with(files.c.path, file.path + "/"))
        others = starts_with(files.c.path, paths.space_of(file.path) + "/") & (files.c.path != file.path)
        values = {"digest": file.digest, "size": file.size}
        upsert = self._database.insert(files).values(agent_id=agent_id, path=file.path, **values)

        def change(connection: Connection) -> None:
            if other := connection.scalar(select(files.c.path).where(mine, in_the_way).limit(1)):
                raise CoterieError(Code.FAILED_PRECONDITION, paths.clash(file.path, other))
            if connection.execute(select(func.count()).where(mine, others)).scalar_one() >= limits.FILES_PER_AGENT:
                raise CoterieError(
                    Code.FAILED_PRECONDITION, f"a workspace holds {limits.FILES_PER_AGENT} files at most"
                )
            connection.execute(upsert.on_conflict_do_update(index_elements=list(files.primary_key), set_=values))

        await self._database.write(change)

    async def shared(self, agent_ids: Sequence[str]) -> dict[str, dict[str, SharedFile]]:
        """Each agent's files under workspace/, by path."""

        def query(connection: Connection) -> dict[str, dict[str, SharedFile]]:
            found: dict[str, dict[str, SharedFile]] = {agent_id: {} for agent_id in agent_ids}
            for some in in_lists(agent_ids):
                rows = select(files).where(files.c.agent_id.in_(some), starts_with(files.c.path, "workspace/"))
                for row in connection.execute(rows):
                    file = File(path=row.path, size=row.size, digest=row.digest)
                    found[row.agent_id][row.path] = SharedFile(file, row.applied)
            return found

        return await self._database.read(query)

    async def apply(self, put: Sequence[tuple[str, File]], remove: Sequence[tuple[str, str]]) -> None:
        """Writes and removes (agent id, file) for `apply`, sparing any that changed since the plan was made."""
        unchanged = files.c.digest == files.c.applied
        insert = self._database.insert(files)
        new = insert.excluded
        upsert = insert.on_conflict_do_update(
            index_elements=list(files.primary_key),
            set_={"digest": new.digest, "size": new.size, "applied": new.digest},
            where=or_(unchanged, files.c.digest == new.digest),
        )
        rows = [
            {"agent_id": a, "path": f.path, "digest": f.digest, "size": f.size, "applied": f.digest} for a, f in put
        ]

        def change(connection: Connection) -> None:
            for agent_id, path in remove:
                connection.execute(delete(files).where(files.c.agent_id == agent_id, files.c.path == path, unchanged))
            if rows:
                connection.execute(upsert, rows)

        if rows or remove:
            await self._database.write(change)
