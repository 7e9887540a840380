"""The gRPC edge of memory. What a person writes here needs no approval."""

from sqlalchemy import Connection

from coterie import access, memory, paging, paths
from coterie.access import Action
from coterie.directory import Directory
from coterie.errors import invalid, not_found
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.names import quoted
from coterie.rpc.serving import Caller
from coterie.storage.audit import event
from coterie.v1 import memory_pb2 as pb
from coterie.v1.files_pb2 import File
from coterie_workspace.workspace import Workspace

Request = pb.ListMemoriesRequest | pb.PutMemoryRequest | pb.DeleteMemoryRequest


class MemoryService:
    def __init__(self, directory: Directory, workspace: Workspace) -> None:
        self._directory = directory
        self._workspace = workspace

    def _tier(self, request: Request, caller: Caller, action: Action) -> str:
        """Also fills in the request's scope and the agent's proper name."""
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.SEE) if request.agent else None
        request.scope = request.scope or (pb.MEMORY_SCOPE_AGENT if agent else pb.MEMORY_SCOPE_PERSONAL)
        if request.scope not in memory.SCOPES or (request.scope == pb.MEMORY_SCOPE_AGENT and agent is None):
            raise invalid("the scope is personal, organization, or agent with the agent's name")
        request.agent = agent.spec.name if agent and request.scope == pb.MEMORY_SCOPE_AGENT else ""
        access.decide_memory(caller.user, agent, request.scope, action).require()
        return memory.tier(request.scope, caller.user, agent)

    async def _write(self, caller: Caller, owner: str, agent: str, action: str, file: File) -> None:
        def change(connection: Connection) -> None:
            self._workspace.rows.edit(connection, owner, [FileEdit(new=file)], caller.user.name)
            self._workspace.audit.add(
                connection, [event(caller.user.name, action, paths.impersonal(file.path), agent=agent)]
            )

        await self._workspace.database.write(change)

    async def ListMemories(self, request: pb.ListMemoriesRequest, caller: Caller) -> pb.ListMemoriesResponse:
        owner, size = self._tier(request, caller, Action.RECALL), paging.page_size(request.page_size)
        after = memory.path_of(request.scope, request.page_token) if request.page_token else ""
        files = await self._workspace.rows.below(owner, memory.folder(request.scope), after, size + 1)
        texts = await self._workspace.blobs.whole({file.digest for file in files})
        found = (
            pb.Memory(key=memory.key_of(f.path), text=texts[f.digest].decode(), scope=request.scope) for f in files
        )
        memories, token = paging.page(((entry.key, entry) for entry in found), size)
        return pb.ListMemoriesResponse(memories=memories, next_page_token=token)

    async def PutMemory(self, request: pb.PutMemoryRequest, caller: Caller) -> pb.PutMemoryResponse:
        owner = self._tier(request, caller, Action.REMEMBER)
        path, content = memory.path_of(request.scope, request.key), memory.content_of(request.text)
        await self._write(caller, owner, request.agent, "memory.put", await self._workspace.files.store(path, content))
        return pb.PutMemoryResponse(
            memory=pb.Memory(key=memory.key_of(path), text=content.decode(), scope=request.scope)
        )

    async def DeleteMemory(self, request: pb.DeleteMemoryRequest, caller: Caller) -> pb.DeleteMemoryResponse:
        owner = self._tier(request, caller, Action.REMEMBER)
        path = memory.path_of(request.scope, request.key)
        if await self._workspace.rows.get(owner, path) is None:
            raise not_found(f"that memory has no entry {quoted(request.key)}; `coterie memory list` shows them")
        await self._write(caller, owner, request.agent, "memory.delete", File(path=path))
        return pb.DeleteMemoryResponse()
