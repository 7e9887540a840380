"""Works out what an `apply` would change. Pure: the caller reads the present and carries the plan out."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from coterie import access, limits, names, paths
from coterie.access import Action
from coterie.chart import Chart
from coterie.errors import CoterieError
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.orgfiles import agent_file
from coterie.specs import normalized
from coterie.storage.blobs import manifest_of
from coterie.storage.files import SharedFile
from coterie.v1 import organization_pb2 as pb
from coterie.v1.agents_pb2 import Agent, AgentSpec
from coterie.v1.files_pb2 import File
from coterie.v1.people_pb2 import PLATFORM_ROLE_ADMIN, PLATFORM_ROLE_MEMBER, PlatformRole, User
from coterie_registry import checks
from coterie_registry.effects import effects

CREATE, UPDATE, REMOVE = pb.CHANGE_ACTION_CREATE, pb.CHANGE_ACTION_UPDATE, pb.CHANGE_ACTION_REMOVE
_DIGEST = re.compile(r"[0-9a-f]{64}")
_DETAIL_CHARS = 8 * limits.KB
_ALL_DETAIL_CHARS = 4 * limits.MB
_MOST_PROBLEMS = 200
_MOST_EFFECTS = 5000


@dataclass(frozen=True)
class Present:
    """The organization now. Files are there for the agents that were sent and that the author manages."""

    agents: Mapping[str, Agent]
    users: Mapping[str, User]
    departments: Mapping[str, pb.DepartmentSpec]
    providers: Sequence[str]
    manifests: Mapping[str, Mapping[str, File]]
    workspaces: Mapping[str, Mapping[str, SharedFile]]


@dataclass
class Plan:
    report: pb.ApplyResponse = field(default_factory=pb.ApplyResponse)
    users: dict[str, User] = field(default_factory=dict)
    departments: dict[str, pb.DepartmentSpec | None] = field(default_factory=dict)
    agents: list[Agent] = field(default_factory=list)
    manifests: dict[str, bytes] = field(default_factory=dict)
    # (agent id, edit) in the shared workspaces.
    edits: list[tuple[str, FileEdit]] = field(default_factory=list)
    # (agent, file) whose content the author must send. Knowing a digest does not give a right to its content.
    needed: list[tuple[str, File]] = field(default_factory=list)
    new_context: list[tuple[str, File]] = field(default_factory=list)


class Planner:
    def __init__(self, author: User, present: Present, prune: bool, new_id: Callable[[], str]) -> None:
        self._author = author
        self._present = present
        self._prune = prune
        self._new_id = new_id
        self._plan = Plan()
        self._report = self._plan.report
        self._detail_left = _ALL_DETAIL_CHARS

    def plan(self, org: pb.OrgSpec | None, folders: Sequence[pb.AgentFolder]) -> Plan:
        if org is not None:
            self._users(org)
            self._departments(org)
        specs = [normalized(folder.spec) for folder in folders]
        sent = {spec.name for spec in specs}
        others = [agent for name, agent in self._present.agents.items() if name not in sent]
        leaving = {a.spec.name for a in others if self._prune and not a.retired and self._may(a, Action.MANAGE)}
        staying = {a.spec.name for a in others if self._may(a, Action.SEE) and not a.retired} - leaving
        around = checks.Surroundings(
            self._author,
            sent | staying,
            self._present.users.keys() | self._plan.users.keys(),
            {n: d for n, d in {**self._present.departments, **self._plan.departments}.items() if d is not None},
            self._present.providers,
        )
        if len(sent) < len(specs):
            self._problem("", (), "two agents have the same name")
        for spec, folder in zip(specs, folders, strict=True):
            if len(self._report.problems) < _MOST_PROBLEMS:
                self._agent(spec, folder.files, around)
        for name in sorted(leaving):
            retired = Agent()
            retired.CopyFrom(self._present.agents[name])
            retired.retired = True
            self._plan.agents.append(retired)
            self._change(REMOVE, "agent", name, "retired; `coterie agents restore` brings it back")
        if not self._report.problems and (self._plan.agents or self._plan.departments):
            self._effects(around.departments)
        return self._plan

    def _effects(self, departments: Mapping[str, pb.DepartmentSpec]) -> None:
        changed = {agent.spec.name: agent for agent in self._plan.agents}
        before = Chart(self._present.agents, self._present.departments)
        after = Chart({**self._present.agents, **changed}, departments)
        found = effects(before, after, changed, lambda name: bool(access.role_of(self._author, after.agents[name])))
        self._report.changes.extend(islice(found, _MOST_EFFECTS))
        if next(found, None):
            self._report.notes.append(f"only the first {_MOST_EFFECTS} changes to edges and powers are listed")

    def _may(self, agent: Agent, action: Action) -> bool:
        return bool(access.decide(self._author, agent, action))

    def _problem(self, agent: str, at: Sequence[str], message: str, path: str = "") -> None:
        if len(self._report.problems) < _MOST_PROBLEMS:
            self._report.problems.add(agent=agent, field=at, path=path, message=message)

    def _change(self, action: pb.ChangeAction.ValueType, kind: str, name: str, detail: str = "") -> None:
        most = min(_DETAIL_CHARS, self._detail_left)
        self._detail_left -= min(len(detail), most)
        shown = detail if len(detail) <= most else detail[:most] + "\n..."
        self._report.changes.add(action=action, kind=kind, name=name, detail=shown)

    def _users(self, org: pb.OrgSpec) -> None:
        roles = names.words(PlatformRole.DESCRIPTOR)
        for given, spec in sorted(org.users.items()):
            name = names.canonical(given)
            known = self._present.users.get(name)
            role = spec.role or (known.role if known else PLATFORM_ROLE_MEMBER)
            if known and known.role == role:
                continue
            if fault := names.fault(name):
                self._problem("", ("users", name), fault)
            elif role not in roles:
                self._problem("", ("users", name), f"the role must be one of {', '.join(roles.values())}")
            elif not access.is_admin(self._author):
                self._problem("", ("users", name), "only an admin may add people or change their roles")
            elif name == self._author.name and role != PLATFORM_ROLE_ADMIN:
                self._problem("", ("users", name), "you cannot take your own admin role away; another admin can")
            elif known:
                self._plan.users[name] = User()
                self._plan.users[name].CopyFrom(known)
                self._plan.users[name].role = role
                self._change(UPDATE, "user", name, f"role: {roles[known.role]} -> {roles[role]}")
            else:
                self._plan.users[name] = User(id=self._new_id(), name=name, role=role)
                self._change(CREATE, "user", name)

    def _runs(self, department: pb.DepartmentSpec) -> bool:
        return access.is_admin(self._author) or self._author.name in department.managers

    def _departments(self, org: pb.OrgSpec) -> None:
        people = self._present.users.keys() | self._plan.users.keys()
        sent = {names.canonical(name): spec for name, spec in org.departments.items()}
        for name, given in sorted(sent.items()):
            known = self._present.departments.get(name)
            managers = given.managers or (known.managers if known else [self._author.name])
            spec = pb.DepartmentSpec(
                levels=map(names.canonical, given.levels),
                wiring=given.wiring or pb.WIRING_DOWN,
                reach=given.reach or pb.REACH_ADJACENT,
                managers=dict.fromkeys(map(names.canonical, managers)),
            )
            if spec == known:
                continue
            at = ("departments", name)
            if not (self._runs(known) if known else access.is_builder(self._author)):
                self._problem("", at, f"only an admin or a manager of {name} may change it")
            for fault in filter(None, map(names.fault, [name, *spec.levels])):
                self._problem("", at, fault)
            if not spec.levels or len(set(spec.levels)) < len(spec.levels) or spec.ByteSize() > limits.SPEC_BYTES:
                self._problem("", (*at, "levels"), "a department needs levels, each named once, the highest first")
            if spec.wiring not in pb.Wiring.values() or spec.reach not in pb.Reach.values():
                self._problem("", at, "the wiring or the reach is not one that this version knows")
            for manager in (manager for manager in spec.managers if manager not in people):
                self._problem("", (*at, "managers", manager), f"there is no person {names.quoted(manager)}")
            self._plan.departments[name] = spec
            self._change(UPDATE if known else CREATE, "department", name)
        for name, known in sorted(self._present.departments.items()):
            if self._prune and name not in sent and self._runs(known):
                self._plan.departments[name] = None
                self._change(REMOVE, "department", name)

    def _agent(self, spec: AgentSpec, files: Sequence[File], around: checks.Surroundings) -> None:
        name = spec.name
        known = self._present.agents.get(name)
        if known and not self._may(known, Action.MANAGE):
            return self._problem(name, ("name",), f"the name {name} belongs to an agent that you do not manage")
        if not known and not access.is_builder(self._author):
            return self._problem(name, ("name",), "only an admin or a creator may create agents")
        agent = Agent()
        agent.CopyFrom(known or Agent(id=self._new_id(), creator_id=self._author.id))
        if problems := checks.spec_problems(spec, agent.spec, around):
            return self._report.problems.extend(problems)
        self._report.notes.extend(checks.spec_notes(spec, around.providers))
        if not known:
            self._change(CREATE, "agent", name)
        elif known.retired or spec != known.spec:
            self._change(UPDATE, "agent", name, "\n".join(["restored"] * known.retired + self._diff(known.spec, spec)))
        agent.retired = False
        agent.spec.CopyFrom(spec)
        self._files(agent, self._sent_files(name, files))
        if agent != known:
            self._plan.agents.append(agent)
        return None

    def _diff(self, old: AgentSpec, new: AgentSpec) -> list[str]:
        if self._detail_left <= 0:
            return []
        before, after = agent_file(old).splitlines(), agent_file(new).splitlines()
        return list(difflib.unified_diff(before, after, lineterm="", n=1))[2:]

    def _sent_files(self, agent: str, files: Sequence[File]) -> dict[str, File]:
        sent = {}
        for file in files:
            try:
                path = paths.clean(file.path)
            except CoterieError as error:
                self._problem(agent, (), error.message)
                continue
            if path.startswith("users/") or path in sent or not _DIGEST.fullmatch(file.digest):
                self._problem(agent, (), f"{path!r} is personal, was sent twice, or has no SHA-256", path)
            else:
                sent[path] = File(path=path, size=file.size, digest=file.digest)
        return sent

    def _files(self, agent: Agent, sent: Mapping[str, File]) -> None:
        name = agent.spec.name
        defined = self._present.manifests.get(agent.files_digest, {})
        shared = self._present.workspaces.get(agent.id, {})
        stored = {**defined, **{path: row.file for path, row in shared.items()}}
        at_hand = {(file.digest, file.size) for file in stored.values()}
        final = dict(stored)
        prunable = {path for path in stored if self._prune and not any(map(paths.LITTER.fullmatch, path.split("/")))}
        for path in sorted(sent.keys() | prunable):
            new, old, row = sent.get(path), stored.get(path), shared.get(path)
            if row and row.changed and new != old:
                if new is None or new.digest != row.applied:
                    self._report.notes.append(f"{name}/{path} was changed in the workspace, so it is left as it is")
                continue
            if new is None:
                del final[path]
                self._plan.edits += [(agent.id, FileEdit(new=File(path=path), base=old))] if row else []
                self._change(REMOVE, "file", f"{name}/{path}")
                continue
            if not paths.in_definition(path) and (row is None or row.applied != new.digest):
                self._plan.edits.append((agent.id, FileEdit(new=new, base=old or File(path=path))))
            if new == old:
                continue
            final[path] = new
            self._change(UPDATE if old else CREATE, "file", f"{name}/{path}")
            if (new.digest, new.size) not in at_hand:
                self._plan.needed.append((name, new))
            if path.startswith("config/"):
                self._plan.new_context.append((name, new))
        for path, message in checks.file_faults(final):
            self._problem(name, (), message, path)
        digest, content = manifest_of(file for path, file in final.items() if paths.in_definition(path))
        if digest != agent.files_digest:
            agent.files_digest, self._plan.manifests[digest] = digest, content
