"""An agent's files as one person may see them. Tools and the API both come through here."""

from coterie import access, paths
from coterie.access import Action
from coterie.errors import invalid, not_found
from coterie.names import did_you_mean
from coterie.storage.blobs import Blobs
from coterie.storage.files import WorkspaceFiles
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File
from coterie.v1.people_pb2 import User

_HINT_FROM = 200


class Workspace:
    def __init__(self, blobs: Blobs, rows: WorkspaceFiles) -> None:
        self._blobs = blobs
        self._rows = rows

    def authorize(self, user: User, agent: Agent, action: Action, path: str) -> str:
        """The path from the agent's root, if the person may do that with it."""
        resolved = paths.resolve(path, agent.spec.mode, user.name)
        if not resolved:
            raise invalid("give the path of a file, as in knowledge/plan.md")
        access.decide(user, agent, action, resolved).require()
        return resolved

    async def _get(self, agent: Agent, path: str) -> File | None:
        if paths.in_definition(path):
            return (await self._blobs.manifest(agent.files_digest)).get(path)
        return await self._rows.get(agent.id, path)

    async def find(self, user: User, agent: Agent, path: str) -> File:
        resolved = self.authorize(user, agent, Action.READ, path)
        if file := await self._get(agent, resolved):
            return file
        if await self.below(user, agent, resolved, "", 1):
            raise invalid(f"{resolved} is a folder; list it to see its files")
        visible = [file.path for file in await self.below(user, agent, "", "", _HINT_FROM)]
        same_name = [other for other in visible if other.lower().endswith("/" + paths.clean(path).lower())]
        hint = f"; did you mean {same_name[0]!r}?" if same_name else did_you_mean(resolved, visible)
        raise not_found(f"there is no file {resolved}{hint}")

    async def below(self, user: User, agent: Agent, path: str, after: str, limit: int) -> list[File]:
        """Up to `limit` files at or below a path whose own paths sort after `after`. The root has all of them."""
        own = f"users/{user.name}"
        folder = paths.resolve(path, agent.spec.mode, user.name)
        if not folder:
            folders = [
                f for f in ("config", "knowledge", own, "workspace") if access.decide(user, agent, Action.READ, f)
            ]
        else:
            folders = [self.authorize(user, agent, Action.READ, own if folder == "users" else folder)]
            if file := await self._get(agent, folders[0]):
                return [file] if file.path > after else []
        found: list[File] = []
        for folder in folders:
            if paths.in_definition(folder):
                manifest = await self._blobs.manifest(agent.files_digest)
                found += (file for path, file in manifest.items() if path > after and path.startswith(folder + "/"))
            elif len(found) < limit:
                found += await self._rows.below(agent.id, folder, after, limit)
        return found[:limit]

    async def read(self, file: File, start: int, length: int) -> bytes:
        """`file` must have come from `find`."""
        return await self._blobs.window(file, start, length)
