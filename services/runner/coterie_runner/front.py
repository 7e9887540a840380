"""RunnerService at a fixed address. It reads the records itself, and sends live work on to the hosts."""

from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import TypeVar

from coterie import __version__, access, ids, limits, names, paging
from coterie.access import Action
from coterie.directory import ONLY, Directory
from coterie.errors import hidden, invalid, not_found
from coterie.internal.v1.registry_pb2 import PoolSettings
from coterie.rpc.calling import bearer
from coterie.rpc.routing import HostRouter
from coterie.rpc.serving import Caller
from coterie.runs import is_final
from coterie.storage.audit import AuditLog, event
from coterie.storage.kv import KeyValueStore
from coterie.v1 import runs_pb2 as pb
from coterie_runner import team
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.trees import Updates, with_descendants
from coterie_runner.workspace import NoteTaker

M = TypeVar("M", pb.Run, pb.Session)

# Rows are read before their size is known, and an input can be large.
_RUNS_PER_PAGE = 200


class RunnerFront:
    def __init__(
        self,
        directory: Directory,
        store: KeyValueStore,
        records: Records,
        prompts: Prompts,
        notes: NoteTaker,
        router: HostRouter,
        audit: AuditLog,
    ) -> None:
        self._directory = directory
        self._store = store
        self._records = records
        self._prompts = prompts
        self._notes = notes
        self._router = router
        self._audit = audit

    async def _run(self, run: str, caller: Caller) -> pb.Run:
        ids.session_of(run)
        stored = await self._records.run(run)
        if stored is None:
            raise not_found(ids.no_run(run))
        if not access.may_read_history(self._directory, caller.user, stored.user_id, stored.run.shared_with):
            raise hidden(ids.no_run(run), "the run is someone else's", stored.run.agent)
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
            run = await self._run(request.id, caller)
            awaited = set(run.children) - set(run.background)
            known = await self._descendants(run, caller) if awaited and request.cursor.seq else []
            running = [child.id for child in known if child.id in awaited and not is_final(child.status)]
            updates = self._tree(updates, caller, request.cursor, running)
        async with aclosing(updates):
            async for update in updates:
                yield pb.WatchRunResponse(update=update)

    async def CancelRun(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        credentials = bearer(caller.token)
        return await self._router.call(request.id, lambda link: link.runner.CancelRun(request, metadata=credentials))

    async def GetRun(self, request: pb.GetRunRequest, caller: Caller) -> pb.GetRunResponse:
        run = await self._run(request.id, caller)
        return pb.GetRunResponse(
            run=run, descendants=await self._descendants(run, caller) if request.with_descendants else ()
        )

    async def _descendants(self, run: pb.Run, caller: Caller) -> list[pb.Run]:
        """Its children, the turns of its meetings, the runs that their results woke, and so on down."""
        below, found = {run.id}, []
        for other in await self._records.outlines(run.root or run.id, limits.TREE_RUNS_SHOWN):
            if (other.parent or other.woken_by) in below and other.woken_by != run.id:
                below.add(other.id)
                found.append(other)
        return self._readable(caller, found)

    def _histories(self, name: str, caller: Caller) -> tuple[str, list[str]]:
        """The agent to list, and whether its shared history is the caller's to read.

        A person keeps their own history with an agent that they can no longer see.
        """
        name = names.canonical(name)
        if name and names.fault(name):
            access.agent_for(self._directory, caller.user, name, Action.SEE)
        agent = self._directory.agents.get(name)
        return name, [name] if agent and access.role_of(caller.user, agent) else []

    def _readable(self, caller: Caller, items: Iterable[M]) -> list[M]:
        """Leaves out the shared chats that the caller started but has lost their role for."""
        user = caller.user
        return [item for item in items if access.may_read_history(self._directory, user, user.id, item.shared_with)]

    async def ListRuns(self, request: pb.ListRunsRequest, caller: Caller) -> pb.ListRunsResponse:
        user, size = caller.user, min(paging.page_size(request.page_size), _RUNS_PER_PAGE)
        if request.session:
            stored = await self._records.session(ids.session(request.session))
            if not (
                stored
                and access.may_read_history(
                    self._directory, user, stored.header.user_id, stored.header.session.shared_with
                )
            ):
                raise not_found(ids.no_session(request.session))
            found = await self._records.runs_in(request.session, request.page_token, size + 1)
        else:
            agent, shared = self._histories(request.agent, caller)
            found = await self._records.list_runs(user.id, agent, request.page_token, size + 1, *shared)
            if agent and not found and not request.page_token:
                access.agent_for(self._directory, user, agent, Action.SEE)
        runs, token = paging.page(found, size)
        return pb.ListRunsResponse(runs=self._readable(caller, runs), next_page_token=token)

    async def ListSessions(self, request: pb.ListSessionsRequest, caller: Caller) -> pb.ListSessionsResponse:
        size, (agent, shared) = paging.page_size(request.page_size), self._histories(request.agent, caller)
        found = await self._records.list_sessions(caller.user.id, agent, request.page_token, size + 1, *shared)
        if agent and not found and not request.page_token:
            access.agent_for(self._directory, caller.user, agent, Action.SEE)
        sessions, token = paging.page(found, size)
        return pb.ListSessionsResponse(sessions=self._readable(caller, sessions), next_page_token=token)

    async def GetPrompt(self, request: pb.GetPromptRequest, caller: Caller) -> pb.GetPromptResponse:
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.MANAGE)
        who = access.principal_in_chat(caller.user, agent)
        notes = team.with_team(self._directory, who, agent, (await self._notes.of(who, agent, onboards=True)).text)
        return pb.GetPromptResponse(prompt="\n\n".join(filter(None, (await self._prompts.of(agent), notes))))

    async def GetStatus(self, request: pb.GetStatusRequest, caller: Caller) -> pb.GetStatusResponse:
        def sees(agent: str) -> bool:
            return bool(access.role_of(caller.user, self._directory.agents[agent]))

        hosts = (await self._router.ping(timeout=2)).values()
        return pb.GetStatusResponse(
            ready=any(not (host.draining or host.isolated) for host in hosts),
            version=__version__,
            hosts=hosts,
            default_model=self._directory.default_model,
            paused=[stop for stop in self._directory.stops.values() if not stop.agent or sees(stop.agent)],
        )

    async def ScaleHosts(self, request: pb.ScaleHostsRequest, caller: Caller) -> pb.ScaleHostsResponse:
        await scale(self._store, self._directory, request.hosts)
        self._audit.note(event(caller.user.name, "hosts.scale", str(request.hosts)))
        return pb.ScaleHostsResponse()


async def scale(store: KeyValueStore, directory: Directory, hosts: int) -> None:
    if not 1 <= hosts <= limits.HOSTS:
        raise invalid(f"the number of hosts must be from 1 to {limits.HOSTS}")
    await store.swap({}, {directory.pool.key(ONLY): PoolSettings(hosts=hosts).SerializeToString()})
