"""The work during the faults: clients that remember what they were told, and a model that signs its answers."""

import asyncio
import itertools
import random
import secrets
import threading
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field

from coterie.client import Code, CoterieError
from coterie.client.aio import AsyncClient
from coterie.v1 import runs_pb2 as pb
from coterie.v1.meetings_pb2 import MEETING_FORMAT_ROUND_ROBIN, StartMeetingRequest
from tests.support.model_server import Answer, Call

CHILDREN = 2
SPEAKERS = ("chair", "guest1", "guest2")
TURNS = 5


def task_of(request):
    """The input of a run that was cancelled before it answered is joined to the next one."""
    return request.last_user.split()[-1]


def model_script(request):
    """A lead reads a file, delegates twice and answers. A worker reads a file, writes one and answers.

    A boss delegates without waiting, and answers again when it is woken. In a meeting everyone just talks.
    Each answer starts with a mark of its own, so the checker can tell the attempts at one step apart.
    """
    task, results, mark, role = task_of(request), request.results, secrets.token_hex(4), request.system.split()[0]

    def calling(*calls):
        return Answer(f"{mark} calling", [Call(*call) for call in calls], pace=0.6)

    read = ("files_read", {"path": "knowledge/facts.md"})
    if role == "speaker" or task == "</result>":
        return Answer(f"{mark} is heard", pace=0.6)
    if role == "boss":
        return (
            f"{mark} sent" if results else calling(("delegate", {"to": "worker", "task": f"{task}/0", "wait": False}))
        )
    if not results:
        return calling(read, *[("files_write", {"path": f"done/{task}", "content": mark})] * (role == "worker"))
    if role == "lead" and len(results) == 1:
        return calling(*(("delegate", {"to": "worker", "task": f"{task}/{part}"}) for part in range(CHILDREN)))
    told = [result.text for result in results if not result.text.startswith("Changed")]
    return Answer(f"{mark} {task} is done: [{', '.join(told)}]", deltas=5, pace=0.6)


def set_up(admin):
    permissions = {"read_workspace": True, "stage_changes": True, "require_approval": False}
    settings = {"permissions": permissions, "files": {"knowledge/facts.md": "facts"}, "default_role": "ROLE_EDITOR"}
    admin.agent("worker", persona="worker", tools=["files"], **settings)
    for name in ("lead", "boss"):
        admin.agent(name, persona=name, tools=["files", "delegation"], delegates_to=["worker"], **settings)
    for name in SPEAKERS:
        admin.agent(name, persona="speaker", **settings)
    admin.cli("budgets", "set", "organization", "--tokens", 10**10)


@dataclass
class Job:
    task: str
    # watch: stays to the end. leave: goes once it is accepted, so only the platform can finish it. cancel: cancels.
    # boss: asks the boss and leaves. meet: convenes a meeting and watches it.
    manner: str
    meeting: object = None
    events: list = field(default_factory=list)
    error: str = ""

    @property
    def accepted(self):
        return self.events[0].accepted if self.events else None


class Load:
    def __init__(self, urls, tokens, clients, seed):
        self.jobs = []
        self._logins = [(url, token) for url in urls for token in tokens]
        self._clients, self._seed = clients, seed
        self._numbers = itertools.count()
        self._stopping = threading.Event()

    def start(self):
        self._stopping.clear()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()

    def finish(self, timeout):
        """False if some client was still waiting after `timeout` seconds."""
        self._stopping.set()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    async def _run(self):
        async with AsyncExitStack() as exits:
            clients = [await exits.enter_async_context(AsyncClient(*login)) for login in self._logins]
            work = (
                self._client(clients[n % len(clients)], random.Random(f"{self._seed}/{n}"))
                for n in range(self._clients)
            )
            await asyncio.gather(*work)

    async def _client(self, client, chance):
        await asyncio.sleep(chance.uniform(0, 4))
        session = ""
        while not self._stopping.is_set():
            job = Job(
                f"job{next(self._numbers)}",
                chance.choices(["watch", "leave", "cancel", "boss", "meet"], [12, 3, 1, 2, 2])[0],
            )
            self.jobs.append(job)
            try:
                await (_meet(client, job) if job.manner == "meet" else self._do(client, job, session, chance))
            except CoterieError as error:
                job.error = f"{error.code}: {error.message}"
            session = job.accepted.session if job.accepted and job.manner != "boss" and chance.random() < 0.4 else ""

    async def _do(self, client, job, session, chance):
        agent, session = ("boss", "") if job.manner == "boss" else ("lead", session)
        request = pb.StartRunRequest(agent=agent, text=job.task, session=session, request_id=job.task)

        async def attend():
            async with aclosing(client.events(request)) as events:
                async for event in events:
                    job.events.append(event)
                    if job.manner != "watch":
                        return

        # Only a start that was never acknowledged is repeated. After that the client must stay attached by itself.
        await _repeating(attend, lambda: not job.events)
        if job.manner != "watch":
            await asyncio.sleep(chance.uniform(0, 8))
        if job.manner == "cancel":
            await _repeating(lambda: client.runner.cancel_run(pb.CancelRunRequest(id=job.accepted.id)), lambda: True)


async def _meet(client, job):
    request = StartMeetingRequest(
        facilitator=SPEAKERS[0], participants=SPEAKERS[1:], topic=job.task, request_id=job.task
    )
    request.format, request.max_turns = MEETING_FORMAT_ROUND_ROBIN, TURNS
    job.meeting = (await _repeating(lambda: client.meetings.start_meeting(request), lambda: True)).meeting
    turns = []
    async for update in client.meeting_updates(job.meeting.id):
        turns += update.turns
    del update.turns[:]
    update.turns.extend(turns)
    job.meeting = update


async def _repeating(call, may_repeat):
    while True:
        try:
            return await call()
        except CoterieError as error:
            if error.code is not Code.UNAVAILABLE or not may_repeat():
                raise
        await asyncio.sleep(0.5)
