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
from tests.support.model_server import Answer, Call

CHILDREN = 2


def task_of(request):
    """The input of a run that was cancelled before it answered is joined to the next one."""
    return request.last_user.split()[-1]


def model_script(request):
    """A lead reads a file, delegates twice and answers. A worker reads a file and answers.

    Each answer starts with a mark of its own, so the checker can tell the attempts at one step apart.
    """
    task, results, mark = task_of(request), request.results, secrets.token_hex(4)
    if not results:
        return Answer(f"{mark} reading", [Call("files_read", {"path": "knowledge/facts.md"})], pace=0.6)
    if "delegate" in request.tools and len(results) == 1:
        calls = [Call("delegate", {"to": "worker", "task": f"{task}/{part}"}) for part in range(CHILDREN)]
        return Answer(f"{mark} delegating", calls, pace=0.6)
    return Answer(f"{mark} {task} is done: [{', '.join(result.text for result in results)}]", deltas=5, pace=0.6)


def set_up(admin):
    settings = {"permissions": {"read_workspace": True}, "files": {"knowledge/facts.md": "facts"}}
    admin.agent("worker", tools=["files"], **settings)
    admin.agent("lead", tools=["files", "delegation"], delegates_to=["worker"], default_role="ROLE_EDITOR", **settings)


@dataclass
class Job:
    task: str
    # watch: stays to the end. leave: goes once it is accepted, so only the platform can finish it. cancel: cancels.
    manner: str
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
            job = Job(f"job{next(self._numbers)}", chance.choices(["watch", "leave", "cancel"], [16, 3, 1])[0])
            self.jobs.append(job)
            try:
                await self._do(client, job, session, chance)
            except CoterieError as error:
                job.error = f"{error.code}: {error.message}"
            session = job.accepted.session if job.accepted and chance.random() < 0.4 else ""

    async def _do(self, client, job, session, chance):
        request = pb.StartRunRequest(agent="lead", text=job.task, session=session, request_id=job.task)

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


async def _repeating(call, may_repeat):
    while True:
        try:
            return await call()
        except CoterieError as error:
            if error.code is not Code.UNAVAILABLE or not may_repeat():
                raise
        await asyncio.sleep(0.5)
