"""`apply`, `diff` and `export`."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import Message

from coterie import access, ids, limits, memory, names, paths
from coterie.access import Action
from coterie.directory import Table
from coterie.errors import Code, CoterieError, invalid
from coterie.internal.v1.registry_pb2 import FollowUp
from coterie.rpc.serving import Caller
from coterie.storage import kv
from coterie.storage.audit import event
from coterie.storage.blobs import Blobs, digest_of
from coterie.storage.files import WorkspaceFiles
from coterie.v1 import organization_pb2 as pb
from coterie.v1.files_pb2 import File
from coterie.v1.people_pb2 import PlatformRole, User
from coterie_registry import checks
from coterie_registry.follow_ups import follow_up
from coterie_registry.hub import Hub
from coterie_registry.plan import Plan, Planner, Present
from coterie_registry.revisions import revise

M = TypeVar("M", bound=Message)
Writes = dict[str, bytes | None]

_SPECS_BYTES = 512 * limits.MB
_BATCH_BYTES = 4 * limits.MB
_EXPORT_BATCH = 200


@dataclass
class _Upload:
    options: pb.ApplyOptions = field(default_factory=pb.ApplyOptions)
    org: pb.OrgSpec | None = None
    folders: list[pb.AgentFolder] = field(default_factory=list)
    # The size of each content that arrived, by digest.
    contents: dict[str, int] = field(default_factory=dict)


class OrganizationService:
    def __init__(self, hub: Hub, blobs: Blobs, files: WorkspaceFiles) -> None:
        self._hub = hub
        self._directory = hub.directory
        self._blobs = blobs
        self._files = files

    async def Apply(self, requests: AsyncIterator[pb.ApplyRequest], caller: Caller) -> pb.ApplyResponse:
        user = caller.user
        if not any(access.decide(user, agent, Action.MANAGE) for agent in self._directory.agents.values()):
            access.require_builder(user, "apply files, unless they manage an agent")
        upload = await self._receive(requests)
        revisions: dict[str, int] = {}
        # An upload can take as long as its sender likes, so their rights are read again at its end.
        user = self._directory.authenticate(caller.token)
        present = await self._present(user, upload, revisions)
        user = present.users[user.name]
        planner = Planner(user, present, upload.options.prune, ids.fresh)
        plan = await asyncio.to_thread(planner.plan, upload.org, upload.folders)
        report = plan.report
        missing = [(agent, file) for agent, file in plan.needed if upload.contents.get(file.digest) != file.size]
        retiring = {memory.agent_tier(agent): agent.spec.name for agent in plan.agents if agent.retired}
        report.losing_memory.extend(sorted(retiring[tier] for tier in await self._files.owning_any(list(retiring))))
        if upload.options.dry_run:
            report.needed_digests.extend(dict.fromkeys(file.digest for _, file in missing))
            return report
        if report.losing_memory and not upload.options.delete_memory:
            raise CoterieError(Code.FAILED_PRECONDITION, checks.losing_memory(report.losing_memory))
        for agent, file in missing[:20]:
            report.problems.add(agent=agent, path=file.path, message="its content did not arrive; apply again")
        if not report.problems:
            await self._check_context(plan)
        if not report.problems:
            # Once the first write is made, a caller who leaves must not stop the rest.
            await asyncio.shield(self._carry_out(plan, present, revisions, user))
        return report

    async def _receive(self, requests: AsyncIterator[pb.ApplyRequest]) -> _Upload:
        """Contents go straight to the records, where nothing points at them yet."""
        upload = _Upload()
        content = bytearray()
        unstored: dict[str, bytearray] = {}
        specs_size = unstored_size = 0
        async for request in requests:
            match request.WhichOneof("part"):
                case "options":
                    upload.options = request.options
                case "org":
                    upload.org = request.org
                case "agent":
                    upload.folders.append(request.agent)
                    specs_size += request.agent.ByteSize()
                    if len(upload.folders) > limits.AGENTS_PER_APPLY or specs_size > _SPECS_BYTES:
                        most = f"{limits.AGENTS_PER_APPLY} agents and {limits.size(_SPECS_BYTES)} of settings"
                        raise invalid(f"one apply takes {most} at most; apply the folder in parts")
                case "content":
                    content += request.content.data
                    if len(content) > limits.FILE_BYTES:
                        raise invalid(f"a file is larger than {limits.size(limits.FILE_BYTES)}")
                    if request.content.last:
                        digest = (
                            await asyncio.to_thread(digest_of, content)
                            if len(content) > limits.MB
                            else digest_of(content)
                        )
                        upload.contents[digest], unstored[digest] = len(content), content
                        unstored_size, content = unstored_size + len(content), bytearray()
                    if unstored_size > _BATCH_BYTES:
                        await self._blobs.put(unstored)
                        unstored, unstored_size = {}, 0
                case "end":
                    await self._blobs.put(unstored)
                    return upload
        raise invalid("the upload ended early, so nothing was changed")

    async def _table(self, table: Table[M], revisions: dict[str, int]) -> dict[str, M]:
        items = await self._hub.store.range(table.prefix)
        revisions.update((item.key, item.revision) for item in items)
        return {item.key.removeprefix(table.prefix): table.kind.FromString(item.value) for item in items}

    async def _present(self, user: User, upload: _Upload, revisions: dict[str, int]) -> Present:
        agents = await self._table(self._directory.agents, revisions)
        sent = (agents.get(names.canonical(folder.spec.name)) for folder in upload.folders)
        managed = [agent for agent in sent if agent and access.decide(user, agent, Action.MANAGE)]
        return Present(
            agents=agents,
            users=await self._table(self._directory.users, revisions),
            departments=await self._table(self._directory.departments, revisions),
            providers=list(self._directory.providers),
            manifests=await self._blobs.manifests({agent.files_digest for agent in managed}),
            workspaces=await self._files.shared([agent.id for agent in managed]),
        )

    async def _check_context(self, plan: Plan) -> None:
        for start in range(0, len(plan.new_context), 100):
            some = plan.new_context[start : start + 100]
            contents = await self._blobs.whole({file.digest for _, file in some})
            for agent, file in some:
                if fault := paths.context_fault(file.path, contents[file.digest]):
                    plan.report.problems.add(agent=agent, path=file.path, message=fault)

    def _writes(self, plan: Plan, present: Present, author: User) -> Iterator[Writes]:
        def audited(key: str, value: Message | None, action: str, name: str, detail: str) -> Writes:
            work = FollowUp(events=[event(author.name, action, name, detail)])
            return {key: value.SerializeToString() if value else None, **follow_up(work)}

        for name, user in plan.users.items():
            role = names.words(PlatformRole.DESCRIPTOR)[user.role]
            yield audited(self._directory.users.key(name), user, "user.role", name, role)
        for name, department in plan.departments.items():
            action = "department.set" if department else "department.remove"
            yield audited(self._directory.departments.key(name), department, action, name, "")
        for agent in plan.agents:
            yield revise(self._directory, present.agents.get(agent.spec.name), agent, author)

    async def _carry_out(self, plan: Plan, present: Present, revisions: Mapping[str, int], author: User) -> None:
        await self._blobs.put(plan.manifests)
        last = 0
        for batch in _swaps(self._writes(plan, present, author)):
            # The author must still be who they were, or two admins could each demote the other.
            expect = {key: revisions.get(key, 0) for key in (*batch, self._directory.users.key(author.name))}
            revision = await self._hub.store.swap(expect, batch)
            if revision is None:
                done = "a part was applied" if last else "nothing was changed"
                raise CoterieError(Code.ABORTED, f"someone changed the organization meanwhile and {done}; apply again")
            last = revision
        await self._files.apply(plan.edits, author.name)
        if plan.edits:
            applied = event(author.name, "file.apply", f"{len(plan.edits)} workspace files")
            await self._hub.store.swap({}, follow_up(FollowUp(events=[applied])))
        await self._hub.settle(last)

    async def Export(self, request: pb.ExportRequest, caller: Caller) -> AsyncIterator[pb.ExportResponse]:
        user, directory = caller.user, self._directory
        admin = access.is_admin(user)
        org = pb.OrgSpec(
            users={name: pb.UserSpec(role=other.role) for name, other in directory.users.items() if admin},
            departments={name: d for name, d in directory.departments.items() if admin or user.name in d.managers},
        )
        yield pb.ExportResponse(org=org)
        agents = [
            a for _, a in sorted(directory.agents.items()) if not a.retired and access.decide(user, a, Action.MANAGE)
        ]
        sent: set[str] = set()
        for start in range(0, len(agents), _EXPORT_BATCH):
            some = agents[start : start + _EXPORT_BATCH]
            manifests = await self._blobs.manifests({agent.files_digest for agent in some})
            shared = await self._files.shared([agent.id for agent in some])
            for agent in some:
                files = [*manifests[agent.files_digest].values(), *(row.file for row in shared[agent.id].values())]
                yield pb.ExportResponse(agent=pb.AgentFolder(spec=agent.spec, files=files))
                unsent = {file.digest: file for file in files if file.digest not in sent}
                sent.update(unsent)
                async for content in self._contents(list(unsent.values())):
                    yield pb.ExportResponse(content=content)

    async def _contents(self, files: list[File]) -> AsyncIterator[pb.Content]:
        small = [file.digest for file in files if file.size <= limits.CHUNK_BYTES]
        for start in range(0, len(small), 100):
            for digest, data in (await self._blobs.whole(small[start : start + 100])).items():
                yield pb.Content(digest=digest, data=data, last=True)
        for file in (file for file in files if file.size > limits.CHUNK_BYTES):
            left = file.size
            async for data in self._blobs.pieces(file):
                left -= len(data)
                yield pb.Content(digest=file.digest, data=data, last=not left)


def _swaps(groups: Iterator[Writes]) -> Iterator[Writes]:
    """Packs groups of writes into as few swaps as the store allows, keeping each group whole."""
    batch: Writes = {}
    size = 0
    for group in groups:
        added = sum(len(key) * 2 + len(value or b"") for key, value in group.items())
        if len(batch) + len(group) >= kv.MAX_OPERATIONS or size + added > kv.MAX_BYTES:
            yield batch
            batch, size = {}, 0
        batch |= group
        size += added
    if batch:
        yield batch
