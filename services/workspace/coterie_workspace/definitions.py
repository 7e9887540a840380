"""Files in config/ and knowledge/ belong to an agent's revisions, so the registry changes them."""

from collections.abc import AsyncIterator, Iterable

import grpc

from coterie import limits, paths
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.internal.v1.registry_pb2 import EditAgentFilesRequest
from coterie.internal.v1.registry_pb2_grpc import DirectoryServiceStub
from coterie.rpc.calling import Metadata, bearer, translated
from coterie.rpc.serving import Caller
from coterie.storage.blobs import Blobs
from coterie.v1.agents_pb2 import ListAgentRevisionsRequest
from coterie.v1.agents_pb2_grpc import AgentServiceStub
from coterie.v1.files_pb2 import File, FileVersion


class Definitions:
    def __init__(self, registry: grpc.aio.Channel, credentials: Metadata, blobs: Blobs) -> None:
        self._directory = DirectoryServiceStub(registry)
        self._agents = AgentServiceStub(registry)
        self._credentials = credentials
        self._blobs = blobs

    async def edit(self, caller: Caller, agent: str, edits: Iterable[FileEdit]) -> None:
        """Makes those of the edits that are the registry's. A repeat changes nothing."""
        if own := [edit for edit in edits if paths.in_definition(edit.new.path)]:
            request = EditAgentFilesRequest(user_id=caller.user.id, agent=agent, edits=own)
            with translated():
                await self._directory.EditAgentFiles(request, metadata=self._credentials)

    async def versions(self, caller: Caller, agent: str, path: str) -> AsyncIterator[FileVersion]:
        """The revisions in which a file changed, the newest first."""
        request = ListAgentRevisionsRequest(name=agent, page_size=limits.MAX_PAGE)
        later = None
        while later is None or request.page_token:
            with translated():
                page = await self._agents.ListAgentRevisions(request, metadata=bearer(caller.token))
            for revision in page.revisions:
                file = (await self._blobs.manifest(revision.files_digest)).get(path, File(path=path))
                if later and later.file != file:
                    yield later
                later = FileVersion(
                    version=revision.revision, file=file, author=revision.updated_by, created_at=revision.updated_at
                )
            request.page_token = page.next_page_token
        if later.file.digest:
            yield later
