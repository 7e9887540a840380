"""Single agents: creating, changing, copying, retiring and showing them."""

from collections.abc import AsyncIterator, Awaitable, Callable

from coterie import access, ids, memory, names, paging
from coterie.access import Action
from coterie.errors import Code, CoterieError, invalid
from coterie.internal.v1 import registry_pb2
from coterie.rpc.serving import Caller
from coterie.specs import normalized
from coterie.storage.blobs import Blobs, manifest_of
from coterie.storage.files import WorkspaceFiles, conflict
from coterie.v1 import agents_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_registry import checks
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.revisions import history_prefix, revise

_REVISIONS_PER_PAGE = 20


def _profile(agent: pb.Agent, user: User) -> pb.Agent:
    spec = agent.spec
    public = pb.AgentSpec(
        name=spec.name, description=spec.description, mode=spec.mode, department=spec.department, level=spec.level
    )
    role = access.role_of(user, agent)
    return pb.Agent(id=agent.id, spec=public, revision=agent.revision, retired=agent.retired, role=role)


def _shown(agent: pb.Agent, user: User) -> pb.Agent:
    if not access.decide(user, agent, Action.MANAGE):
        return _profile(agent, user)
    whole = pb.Agent(role=pb.ROLE_MANAGER)
    whole.MergeFrom(agent)
    return whole


class AgentService:
    def __init__(self, hub: Hub, blobs: Blobs, files: WorkspaceFiles) -> None:
        self._hub = hub
        self._directory = hub.directory
        self._blobs = blobs
        self._files = files

    def _check(self, spec: pb.AgentSpec, stored: pb.AgentSpec, user: User) -> None:
        directory = self._directory
        visible = {
            name for name, agent in directory.agents.items() if access.role_of(user, agent) and not agent.retired
        }
        around = checks.Surroundings(user, visible, directory.users, directory.departments, directory.providers)
        if problems := checks.spec_problems(spec, stored, around):
            raise invalid(problems[0].message)

    async def _create(self, spec: pb.AgentSpec, files_digest: str, request_id: str, user: User) -> pb.Agent:
        agent_id = ids.derived(user.id, spec.name, request_id or ids.fresh())

        async def decide(change: Edit) -> pb.Agent:
            if known := await change.read(self._directory.agents, spec.name):
                if known.id == agent_id:
                    return known
                raise CoterieError(Code.ALREADY_EXISTS, f"the name {spec.name} is taken; choose another")
            agent = pb.Agent(id=agent_id, spec=spec, files_digest=files_digest, creator_id=user.id)
            change.write.update(revise(self._directory, None, agent, user))
            return agent

        return _shown(await edit(self._hub, decide), user)

    async def _change(self, name: str, user: User, alter: Callable[[pb.Agent], Awaitable[None]]) -> pb.Agent:
        name = access.agent_for(self._directory, user, name, Action.MANAGE).spec.name

        async def decide(change: Edit) -> pb.Agent:
            before = await change.read(self._directory.agents, name)
            assert before is not None, "agents are never deleted"
            access.decide(user, before, Action.MANAGE).require()
            agent = pb.Agent()
            agent.CopyFrom(before)
            await alter(agent)
            if agent != before:
                change.write.update(revise(self._directory, before, agent, user))
            return agent

        return _shown(await edit(self._hub, decide), user)

    async def CreateAgent(self, request: pb.CreateAgentRequest, caller: Caller) -> pb.CreateAgentResponse:
        spec = normalized(request.spec)
        self._check(spec, pb.AgentSpec(), caller.user)
        return pb.CreateAgentResponse(agent=await self._create(spec, "", request.request_id, caller.user))

    async def DuplicateAgent(self, request: pb.DuplicateAgentRequest, caller: Caller) -> pb.DuplicateAgentResponse:
        source = access.agent_for(self._directory, caller.user, request.name, Action.MANAGE)
        spec = normalized(source.spec)
        spec.name = names.canonical(request.new_name)
        for field in ("members", "automations", "department", "level"):
            spec.ClearField(field)
        self._check(spec, source.spec, caller.user)
        agent = await self._create(spec, source.files_digest, request.request_id, caller.user)
        return pb.DuplicateAgentResponse(agent=agent)

    async def UpdateAgent(self, request: pb.UpdateAgentRequest, caller: Caller) -> pb.UpdateAgentResponse:
        spec = normalized(request.spec)

        async def alter(agent: pb.Agent) -> None:
            if request.revision not in (0, agent.revision) and spec != agent.spec:
                raise CoterieError(Code.ABORTED, f"{spec.name} has changed and is at revision {agent.revision}")
            self._check(spec, agent.spec, caller.user)
            agent.spec.CopyFrom(spec)

        return pb.UpdateAgentResponse(agent=await self._change(spec.name, caller.user, alter))

    async def RetireAgent(self, request: pb.RetireAgentRequest, caller: Caller) -> pb.RetireAgentResponse:
        async def alter(agent: pb.Agent) -> None:
            if not request.delete_memory and await self._files.owning_any([memory.agent_tier(agent)]):
                raise CoterieError(Code.FAILED_PRECONDITION, checks.losing_memory([agent.spec.name]))
            agent.retired = True

        return pb.RetireAgentResponse(agent=await self._change(request.name, caller.user, alter))

    async def RestoreAgent(self, request: pb.RestoreAgentRequest, caller: Caller) -> pb.RestoreAgentResponse:
        async def alter(agent: pb.Agent) -> None:
            agent.retired = False

        return pb.RestoreAgentResponse(agent=await self._change(request.name, caller.user, alter))

    async def GetAgent(self, request: pb.GetAgentRequest, caller: Caller) -> pb.GetAgentResponse:
        agent = access.agent_for(self._directory, caller.user, request.name, Action.SEE)
        return pb.GetAgentResponse(agent=_shown(agent, caller.user))

    async def ListAgents(self, request: pb.ListAgentsRequest, caller: Caller) -> pb.ListAgentsResponse:
        user, table = caller.user, self._directory.agents
        needed = Action.MANAGE if request.retired else Action.SEE
        after = (table[name] for name in paging.names_after(table, request.page_token))
        listed = (a for a in after if a.retired == request.retired and access.decide(user, a, needed))
        agents, token = paging.page(((a.spec.name, _profile(a, user)) for a in listed), request.page_size)
        return pb.ListAgentsResponse(agents=agents, next_page_token=token)

    async def ListAgentRevisions(
        self, request: pb.ListAgentRevisionsRequest, caller: Caller
    ) -> pb.ListAgentRevisionsResponse:
        prefix = history_prefix(access.agent_for(self._directory, caller.user, request.name, Action.MANAGE))
        size = min(paging.page_size(request.page_size), _REVISIONS_PER_PAGE)
        items = await self._hub.store.range(prefix, after=prefix + request.page_token[:16], limit=size + 1)
        revisions, token = paging.page(
            ((i.key.removeprefix(prefix), pb.Agent.FromString(i.value)) for i in items), size
        )
        return pb.ListAgentRevisionsResponse(revisions=revisions, next_page_token=token)

    async def edit_files(self, request: registry_pb2.EditAgentFilesRequest) -> None:
        async def alter(agent: pb.Agent) -> None:
            files = dict(await self._blobs.manifest(agent.files_digest))
            for change in request.edits:
                new, old = change.new, files.pop(change.new.path, None)
                if change.HasField("base") and (old.digest if old else "") not in (change.base.digest, new.digest):
                    raise conflict(new.path)
                files |= {new.path: new} if new.digest else {}
            if fault := next((message for _, message in checks.file_faults(files)), None):
                raise invalid(fault)
            agent.files_digest, content = manifest_of(files.values())
            await self._blobs.put({agent.files_digest: content})

        await self._change(request.agent, self._directory.users_by_id[request.user_id], alter)


class DirectoryService:
    def __init__(self, hub: Hub, agents: AgentService) -> None:
        self._hub = hub
        self._agents = agents

    def Watch(self, requests: AsyncIterator[registry_pb2.WatchRequest]) -> AsyncIterator[registry_pb2.WatchResponse]:
        return self._hub.watch(requests)

    async def EditAgentFiles(self, request: registry_pb2.EditAgentFilesRequest) -> registry_pb2.EditAgentFilesResponse:
        await self._agents.edit_files(request)
        return registry_pb2.EditAgentFilesResponse()
