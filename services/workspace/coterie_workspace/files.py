"""An agent's files as one principal may see them. Tools and the API both come through here."""

from coterie import access, limits, paths
from coterie.access import Action, Principal
from coterie.errors import CoterieError, invalid, not_found
from coterie.names import did_you_mean
from coterie.storage.blobs import Blobs
from coterie.storage.files import WorkspaceFiles
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File

_HINT_FROM = 200


class Files:
    def __init__(self, blobs: Blobs, rows: WorkspaceFiles) -> None:
        self._blobs = blobs
        self._rows = rows

    def authorize(self, who: Principal, agent: Agent, action: Action, path: str) -> str:
        """The path from the agent's root, if the principal may do that with it."""
        resolved = paths.resolve(path, access.home_of(who, agent))
        if not resolved:
            raise invalid("give the path of a file, as in knowledge/plan.md")
        access.decide(who, agent, action, resolved).require()
        if action is Action.WRITE and (fault := paths.place_fault(resolved)):
            raise invalid(fault)
        return resolved

    async def _get(self, agent: Agent, path: str) -> File | None:
        if paths.in_definition(path):
            return (await self._blobs.manifest(agent.files_digest)).get(path)
        return await self._rows.get(agent.id, path)

    async def current(self, who: Principal, agent: Agent, action: Action, path: str) -> File:
        """What is at a path now. Its digest is empty if nothing is."""
        resolved = self.authorize(who, agent, action, path)
        return await self._get(agent, resolved) or File(path=resolved)

    async def find(self, who: Principal, agent: Agent, path: str) -> File:
        file = await self.current(who, agent, Action.READ, path)
        if not file.digest:
            raise await self.absence(who, agent, path)
        return file

    async def absence(self, who: Principal, agent: Agent, path: str) -> CoterieError:
        """Says that no file is at a path, and what may have been meant."""
        resolved = self.authorize(who, agent, Action.READ, path)
        if any(file.path != resolved for file in await self.below(who, agent, resolved, "", 1)):
            return invalid(f"{resolved} is a folder; list it to see its files")
        # Personal names are never suggested, so that an error is not personal data.
        nearby = (other.path for other in await self.below(who, agent, "", "", _HINT_FROM))
        visible = [other for other in nearby if not other.startswith("users/")]
        same_name = [other for other in visible if other.lower().endswith("/" + paths.clean(path).lower())]
        hint = f"; did you mean {same_name[0]!r}?" if same_name else did_you_mean(resolved, visible)
        return not_found(f"there is no file {resolved}{hint}")

    async def below(self, who: Principal, agent: Agent, path: str, after: str, limit: int) -> list[File]:
        """Up to `limit` files at or below a path whose own paths sort after `after`. The root has all of them."""
        own = f"users/{access.person(who).name}"
        folder = paths.resolve(path, access.home_of(who, agent))
        if not folder:
            folders = [
                f for f in ("config", "knowledge", own, "workspace") if access.decide(who, agent, Action.READ, f)
            ]
        else:
            folders = [self.authorize(who, agent, Action.READ, own if folder == "users" else folder)]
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
        """`file` must have come from this class."""
        return await self._blobs.window(file, start, length)

    async def check(self, file: File) -> None:
        """Refuses stored content that may not be at its path."""
        if paths.is_context(file.path) and file.digest:
            if file.size > limits.CONTEXT_FILE_BYTES:
                raise invalid(
                    f"{file.path} is larger than {limits.size(limits.CONTEXT_FILE_BYTES)}, the most for context"
                )
            if fault := paths.context_fault(file.path, await self.read(file, 0, file.size)):
                raise invalid(fault)

    async def store(self, path: str, content: bytes | bytearray) -> File:
        """Stores content for a path. Nothing points at it yet."""
        file = File(path=path, size=len(content), digest=await self._blobs.add(content))
        await self.check(file)
        return file
