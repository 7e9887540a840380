"""The gRPC edge of the files."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from coterie import access, limits, paging, paths
from coterie.access import Action
from coterie.directory import Directory
from coterie.errors import invalid
from coterie.internal.v1.registry_pb2 import SetAgentFileRequest
from coterie.internal.v1.registry_pb2_grpc import DirectoryServiceStub
from coterie.rpc.calling import Metadata
from coterie.rpc.serving import Caller
from coterie.storage.blobs import Blobs, digest_of
from coterie.storage.files import WorkspaceFiles
from coterie.v1 import files_pb2 as pb
from coterie_workspace.files import Workspace


class FileService:
    def __init__(
        self,
        directory: Directory,
        blobs: Blobs,
        rows: WorkspaceFiles,
        registry: grpc.aio.Channel,
        credentials: Metadata,
    ) -> None:
        self._directory = directory
        self._blobs = blobs
        self._rows = rows
        self._workspace = Workspace(blobs, rows)
        self._registry = DirectoryServiceStub(registry)
        self._credentials = credentials

    async def ListFiles(self, request: pb.ListFilesRequest, caller: Caller) -> pb.ListFilesResponse:
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.SEE)
        size = paging.page_size(request.page_size)
        found = await self._workspace.below(caller.user, agent, request.path, paths.clean(request.page_token), size + 1)
        files, token = paging.page(((file.path, file) for file in found), size)
        return pb.ListFilesResponse(files=files, next_page_token=token)

    async def GetFile(self, request: pb.GetFileRequest, caller: Caller) -> AsyncIterator[pb.GetFileResponse]:
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.SEE)
        async for data in self._blobs.pieces(await self._workspace.find(caller.user, agent, request.path)):
            yield pb.GetFileResponse(data=data)

    async def PutFile(self, requests: AsyncIterator[pb.PutFileRequest], caller: Caller) -> pb.PutFileResponse:
        first = await anext(requests, pb.PutFileRequest())
        agent = access.agent_for(self._directory, caller.user, first.agent, Action.SEE)
        path = self._workspace.authorize(caller.user, agent, Action.WRITE, first.path)
        if fault := paths.place_fault(path):
            raise invalid(fault)
        if first.size > limits.FILE_BYTES:
            raise invalid(f"a file may have {limits.size(limits.FILE_BYTES)} at most")
        content = bytearray(first.data)
        async for request in requests:
            content += request.data
            if len(content) > first.size:
                break
        if len(content) != first.size:
            raise invalid(f"the upload does not have the {first.size} bytes that `size` gave, so nothing was stored")
        file = pb.File(path=path, size=len(content), digest=await asyncio.to_thread(digest_of, content))
        await self._blobs.put({file.digest: content})
        if paths.in_definition(path):
            change = SetAgentFileRequest(user_id=caller.user.id, agent=agent.spec.name, file=file)
            await self._registry.SetAgentFile(change, metadata=self._credentials)
        else:
            await self._rows.put(agent.id, file)
        return pb.PutFileResponse(file=file)
