"""The gRPC edge of the files. What a person writes here needs no approval."""

from collections.abc import AsyncIterator

from sqlalchemy import Connection

from coterie import access, limits, paging, paths
from coterie.access import Action
from coterie.directory import Directory
from coterie.errors import invalid, not_found
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.rpc.serving import Caller
from coterie.storage.audit import event
from coterie.v1 import files_pb2 as pb
from coterie.v1.agents_pb2 import Agent
from coterie_workspace.definitions import Definitions
from coterie_workspace.workspace import Workspace


class FileService:
    def __init__(self, directory: Directory, workspace: Workspace, definitions: Definitions) -> None:
        self._directory = directory
        self._workspace = workspace
        self._files = workspace.files
        self._definitions = definitions

    def _agent(self, name: str, caller: Caller) -> Agent:
        return access.agent_for(self._directory, self._directory.users_by_id[caller.user.id], name, Action.SEE)

    async def _write(self, caller: Caller, agent: Agent, action: str, edit: FileEdit) -> None:
        if paths.in_definition(edit.new.path):
            return await self._definitions.edit(caller, agent.spec.name, [edit])
        done = event(caller.user.name, action, paths.impersonal(edit.new.path), agent=agent.spec.name)

        def change(connection: Connection) -> None:
            self._workspace.rows.edit(connection, agent.id, [edit], caller.user.name)
            self._workspace.audit.add(connection, [done])

        return await self._workspace.database.write(change)

    async def ListFiles(self, request: pb.ListFilesRequest, caller: Caller) -> pb.ListFilesResponse:
        agent, size = self._agent(request.agent, caller), paging.page_size(request.page_size)
        found = await self._files.below(caller.user, agent, request.path, paths.clean(request.page_token), size + 1)
        files, token = paging.page(((file.path, file) for file in found), size)
        return pb.ListFilesResponse(files=files, next_page_token=token)

    async def GetFile(self, request: pb.GetFileRequest, caller: Caller) -> AsyncIterator[pb.GetFileResponse]:
        file = await self._files.find(caller.user, self._agent(request.agent, caller), request.path)
        async for data in self._workspace.blobs.pieces(file):
            yield pb.GetFileResponse(data=data)

    async def PutFile(self, requests: AsyncIterator[pb.PutFileRequest], caller: Caller) -> pb.PutFileResponse:
        first = await anext(requests, pb.PutFileRequest())
        path = self._files.authorize(caller.user, self._agent(first.agent, caller), Action.WRITE, first.path)
        if first.size > limits.FILE_BYTES:
            raise invalid(f"a file may have {limits.size(limits.FILE_BYTES)} at most")
        content = bytearray(first.data)
        async for request in requests:
            content += request.data
            if len(content) > first.size:
                break
        if len(content) != first.size:
            raise invalid(f"the upload does not have the {first.size} bytes that `size` gave, so nothing was stored")
        file = await self._files.store(path, content)
        # An upload can take as long as its sender likes, so the right is checked again at its end.
        user, agent = self._directory.authenticate(caller.token), self._agent(first.agent, caller)
        self._files.authorize(user, agent, Action.WRITE, path)
        await self._write(caller, agent, "file.put", FileEdit(new=file))
        return pb.PutFileResponse(file=file)

    async def DeleteFile(self, request: pb.DeleteFileRequest, caller: Caller) -> pb.DeleteFileResponse:
        agent = self._agent(request.agent, caller)
        file = await self._files.find(caller.user, agent, request.path)
        self._files.authorize(caller.user, agent, Action.WRITE, file.path)
        await self._write(caller, agent, "file.delete", FileEdit(new=pb.File(path=file.path), base=file))
        return pb.DeleteFileResponse()

    async def _versions(self, caller: Caller, agent: Agent, path: str, before: int, limit: int) -> list[pb.FileVersion]:
        if not paths.in_definition(path):
            return await self._workspace.rows.versions(agent.id, path, before, limit)
        found = []
        async for version in self._definitions.versions(caller, agent.spec.name, path):
            found += [version] if version.version < before or not before else []
            if len(found) == limit:
                break
        return found

    async def ListFileVersions(
        self, request: pb.ListFileVersionsRequest, caller: Caller
    ) -> pb.ListFileVersionsResponse:
        agent, size, token = self._agent(request.agent, caller), paging.page_size(request.page_size), request.page_token
        path = self._files.authorize(caller.user, agent, Action.READ, request.path)
        found = await self._versions(caller, agent, path, paging.number(token), size + 1)
        versions, token = paging.page(((str(version.version), version) for version in found), size)
        return pb.ListFileVersionsResponse(versions=versions, next_page_token=token)

    async def RestoreFile(self, request: pb.RestoreFileRequest, caller: Caller) -> pb.RestoreFileResponse:
        agent = self._agent(request.agent, caller)
        now = await self._files.current(caller.user, agent, Action.WRITE, request.path)
        wanted = request.version
        found = await self._versions(caller, agent, now.path, wanted and min(max(wanted, 0), 2**31 - 2) + 1, 2)
        if not found or (wanted and found[0].version != wanted):
            raise not_found(f"{now.path} has no such version; `coterie files history` lists them")
        file = found[0].file if wanted else found[1].file if len(found) > 1 else pb.File(path=now.path)
        await self._write(caller, agent, "file.restore", FileEdit(new=file, base=now))
        return pb.RestoreFileResponse(file=file)
