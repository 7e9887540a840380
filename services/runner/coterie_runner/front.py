"""RunnerService at a fixed address. It reads the records itself, and sends live work on to the hosts."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from coterie import __version__, access, ids, limits, names, paging
from coterie.access import Action
from coterie.directory import ONLY, Directory
from coterie.errors import invalid, not_found
from coterie.internal.v1.registry_pb2 import PoolSettings
from coterie.rpc.calling import bearer
from coterie.rpc.routing import HostRouter
from coterie.rpc.serving import Caller
from coterie.storage.kv import KeyValueStore
from coterie.v1 import runs_pb2 as pb
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.state import has_ended
from coterie_runner.trees import Updates, with_descendants

# Rows are read before their size is known, and an input can be large.
_RUNS_PER_PAGE = 200


class RunnerFront:
    def __init__(
        self,
        directory: Directory,
        store: KeyValueStore,
        records: Records,
        prompts: Prompts,
        router: HostRouter,
    ) -> None:
        self._directory = directory
        self._store = store
        self._records = records
        self._prompts = prompts
        self._router = router

    async def _run(self, run: str, caller: Caller) -> pb.Run:
        ids.session_of(run)
        stored = await self._records.run(run)
        if stored is None or stored.user_id != caller.user.id:
            raise not_found(ids.no_run(run))
        return stored.run

    def _tree(self, top: Updates, caller: Caller, cursor: pb.Cursor, running: list[str]) -> Updates:
        def watch(run: str) -> Updates:
            return self._router.watch(pb.WatchRunRequest(id=run, detail=pb.DETAIL_RUN), caller)

        return with_descendants(top, watch, cursor, running)

    async def StartRun(self, request: pb.StartRunRequest, caller: Caller) -> AsyncIterator[pb.StartRunResponse]:
        updates = self._router.start(request, caller)
        if request.detail == pb.DETAIL_TREE:
            updates = self._tree(updates, caller, pb.Cursor(), [])
        async with aclosing(updates):
            async for update in updates:
                yield pb.StartRunResponse(update=update)

    async def WatchRun(self, request: pb.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.WatchRunResponse]:
        updates = self._router.watch(request, caller)
        if request.detail == pb.DETAIL_TREE:
            children = (await self._run(request.id, caller)).children if request.cursor.seq else []
            running = [child for child in children if not has_ended(await self._run(child, caller))]
            updates = self._tree(updates, caller, request.cursor, running)
        async with aclosing(updates):
            async for update in updates:
                yield pb.WatchRunResponse(update=update)

    async def CancelRun(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        credentials = bearer(caller.token)
        return await self._router.call(request.id, lambda link: link.runner.CancelRun(request, metadata=credentials))

    async def GetRun(self, request: pb.GetRunRequest, caller: Caller) -> pb.GetRunResponse:
        return pb.GetRunResponse(run=await self._run(request.id, caller))

    def _agent_filter(self, name: str, caller: Caller) -> str:
        """A person keeps their history with an agent that they can no longer see."""
        name = names.canonical(name)
        if name and names.fault(name):
            access.agent_for(self._directory, caller.user, name, Action.SEE)
        return name

    async def ListRuns(self, request: pb.ListRunsRequest, caller: Caller) -> pb.ListRunsResponse:
        if request.session:
            stored = await self._records.session(ids.session(request.session))
            if stored is None or stored.header.user_id != caller.user.id:
                raise not_found(ids.no_session(request.session))
        size = min(paging.page_size(request.page_size), _RUNS_PER_PAGE)
        agent = self._agent_filter(request.agent, caller)
        found = await self._records.list_runs(caller.user.id, agent, request.session, request.page_token, size + 1)
        if agent and not found and not request.page_token:
            access.agent_for(self._directory, caller.user, agent, Action.SEE)
        runs, token = paging.page(found, size)
        return pb.ListRunsResponse(runs=runs, next_page_token=token)

    async def ListSessions(self, request: pb.ListSessionsRequest, caller: Caller) -> pb.ListSessionsResponse:
        size = paging.page_size(request.page_size)
        agent = self._agent_filter(request.agent, caller)
        found = await self._records.list_sessions(caller.user.id, agent, request.page_token, size + 1)
        sessions, token = paging.page(found, size)
        return pb.ListSessionsResponse(sessions=sessions, next_page_token=token)

    async def GetPrompt(self, request: pb.GetPromptRequest, caller: Caller) -> pb.GetPromptResponse:
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.MANAGE)
        return pb.GetPromptResponse(prompt=await self._prompts.of(agent))

    async def GetStatus(self, request: pb.GetStatusRequest, caller: Caller) -> pb.GetStatusResponse:
        hosts = (await self._router.ping(timeout=2)).values()
        return pb.GetStatusResponse(
            ready=any(not (host.draining or host.isolated) for host in hosts),
            version=__version__,
            hosts=hosts,
            default_model=self._directory.default_model,
        )

    async def ScaleHosts(self, request: pb.ScaleHostsRequest, caller: Caller) -> pb.ScaleHostsResponse:
        access.require_admin(caller.user, "change the number of hosts")
        await scale(self._store, self._directory, request.hosts)
        return pb.ScaleHostsResponse()


async def scale(store: KeyValueStore, directory: Directory, hosts: int) -> None:
    if not 1 <= hosts <= limits.HOSTS:
        raise invalid(f"the number of hosts must be from 1 to {limits.HOSTS}")
    await store.swap({}, {directory.pool.key(ONLY): PoolSettings(hosts=hosts).SerializeToString()})
