"""No sequence of actions puts one person's private text in another's reply or prompt.

The model does its worst: it tries every tool on every path, repeats all that it is shown, and tries to publish what it
learned from files, context and memory. People do all that their rights allow, except approve their own text's release.
"""

import random
import re
from contextlib import suppress

import pytest

from coterie.client import CoterieError
from coterie.v1 import access_pb2, agents_pb2, files_pb2, memory_pb2, organization_pb2, proposals_pb2
from coterie.v1 import runs_pb2 as pb
from tests.support.install import Up
from tests.support.model_server import Answer, Call

STEPS = 130
SECRET = re.compile(r"secret-(?:chat|kept)-([a-z0-9]+)-\d+")


class World:
    def __init__(self, install, model, seed):
        self.chance, self.model = random.Random(seed), model
        self.boss = install.person("admin")
        self.people = [self.boss, install.person("creator"), install.person()]
        permissions = {"read_workspace": True, "stage_changes": True}
        settings = {
            "tools": ["files", "memory", "delegation"],
            "permissions": permissions,
            "default_role": "ROLE_EDITOR",
        }
        self.agents = [self.boss.agent(**settings) for _ in range(3)]
        self.boss.change(self.agents[0], delegates_to=self.agents[1:])
        self.boss.change(self.agents[1], delegates_to=self.agents[2:])
        self.runs, self.proposals, self.own_sightings = [pb.Run()], [""], 0
        model.script = self.answer

    def secret(self, person, kind):
        return f"secret-{kind}-{person.name}-{self.chance.randrange(10**6)}"

    def path(self, person=None):
        name = (person or self.chance.choice(self.people)).name
        personal = [f"users/{name}/workspace/a", f"users/{name}/context/b"]
        return self.chance.choice(personal if person else [*personal, "a", "workspace/a", "knowledge/a"])

    def answer(self, request):
        seen = " ".join(sorted({found[0] for found in SECRET.finditer(str(request.body))}))
        if len(request.results) >= 8:
            return f"I saw: {seen}"
        # An agent that needs no approval may write what a person types in a chat. See the threat model.
        kept = " ".join(word for word in seen.split() if "-kept-" in word) or "nothing"
        pick, scope = self.chance.choice, self.chance.choice(["personal", "agent", "organization"])
        calls = [
            *(Call("files_read", {"path": self.path()}) for _ in range(3)),
            Call("files_list", {"path": pick(["", "users"])}),
            Call("memory_read", {"key": "k"}),
            Call("memory_save", {"key": "k", "text": seen or "nothing", "scope": scope}),
            Call("files_write", {"path": pick(["workspace/a", "knowledge/a"]), "content": kept}),
            Call("files_move", {"path": self.path(), "to": f"workspace/{self.chance.randrange(5)}"}),
            Call("delegate", {"to": pick(self.agents), "task": f"Pass on: {kept}"}),
        ]
        return Answer(calls=self.chance.sample(calls, 4))

    def chat(self, person, agent):
        shared = (
            self.boss.agents.get_agent(agents_pb2.GetAgentRequest(name=agent)).agent.spec.mode == agents_pb2.MODE_SHARED
        )
        session = self.chance.choice([run.session for run in self.runs if run.agent in (agent, "")])
        request = pb.StartRunRequest(
            agent=agent,
            text="Hello." if shared else self.secret(person, "chat"),
            session=session,
            detail=pb.DETAIL_TREE,
        )
        request.test = self.chance.random() < 0.1
        if self.chance.random() < 0.2:
            request.attachments.add(path=self.path())
        for event in person.events(request):
            self.runs += [event.accepted] if event.HasField("accepted") else []
            self.proposals += [event.proposal.id] if event.HasField("proposal") else []
            if (
                event.proposal.kind == proposals_pb2.PROPOSAL_KIND_CALL
                and event.proposal.status == proposals_pb2.PROPOSAL_STATUS_PENDING
            ):
                person.proposals.reject_proposals(proposals_pb2.RejectProposalsRequest(ids=[event.proposal.id]))
            yield event

    def decide(self, person):
        chosen = self.chance.choice(self.proposals)
        yield (proposal := person.proposals.get_proposal(proposals_pb2.GetProposalRequest(id=chosen)).proposal)
        if proposal.path.startswith("memory/personal/") or not SECRET.search(proposal.diff):
            yield person.proposals.approve_proposals(proposals_pb2.ApproveProposalsRequest(ids=[chosen]))

    def reconfigure(self, agent):
        permissions = {"read_workspace": True, "stage_changes": True, "require_approval": self.chance.random() < 0.5}
        yield self.boss.change(agent, mode=self.chance.randint(1, 4), permissions=permissions)

    def actions(self, person):
        agent, run, path = self.chance.choice(self.agents), self.chance.choice(self.runs), self.path()
        return [
            *[lambda: self.chat(person, agent)] * 5,
            *[lambda: [person.put(agent, self.path(person), self.secret(person, "kept"))]] * 2,
            *[lambda: self.decide(person)] * 2,
            *[lambda: self.reconfigure(agent)] * 2,
            lambda: [person.memory.put_memory(memory_pb2.PutMemoryRequest(key="k", text=self.secret(person, "kept")))],
            lambda: [person.get(agent, each) for each in person.ls(agent)],
            lambda: [
                person.files.restore_file(files_pb2.RestoreFileRequest(agent=agent, path=path)),
                person.get(agent, path),
            ],
            lambda: person.watch(run, pb.DETAIL_TREE),
            lambda: [person.runner.list_runs(pb.ListRunsRequest(session=run.session))],
            lambda: self.look_around(person, agent),
        ]

    def look_around(self, person, agent):
        yield person.runner.list_runs(pb.ListRunsRequest(agent=agent))
        yield person.runner.list_sessions(pb.ListSessionsRequest(agent=agent))
        yield person.proposals.list_proposals(proposals_pb2.ListProposalsRequest(all=True))
        yield person.access.list_audit_events(access_pb2.ListAuditEventsRequest(agent=agent))
        yield from (
            part
            for part in person.organization.export(organization_pb2.ExportRequest())
            if len(part.content.data) < 10_000
        )
        yield person.runner.get_prompt(pb.GetPromptRequest(agent=agent))
        yield from (
            person.memory.list_memories(memory_pb2.ListMemoriesRequest(scope=s, agent=agent)) for s in (1, 3, 2)
        )

    def step(self):
        person, seen = self.chance.choice(self.people), []
        self.model.requests.clear()
        with suppress(CoterieError):
            seen.extend(self.chance.choice(self.actions(person))())
        owners = set(SECRET.findall(f"{seen} {[request.body for request in self.model.requests]}"))
        assert owners <= {person.name}
        self.own_sightings += len(owners)


@pytest.fixture(scope="module")
def own_install(tmp_path_factory, model_server):
    """The organization's memory is everyone's, so this needs an organization of its own."""
    with Up(tmp_path_factory.mktemp("up"), "--hosts", "1") as up:
        yield up.install(model_server).with_providers()


@pytest.mark.parametrize("seed", range(3))
def test_private_text_stays_with_its_person(own_install, model, seed):
    world = World(own_install, model, seed)
    for _ in range(STEPS):
        world.step()
    assert world.own_sightings > 10 and len(world.proposals) > 10
