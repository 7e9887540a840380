"""The asyncio client."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import Self, TypeVar

import aiohttp
from google.protobuf.message import Message

from coterie import connect
from coterie.client.following import Follower, Patience
from coterie.client.login import Login, resolve
from coterie.errors import CoterieError
from coterie.v1 import services
from coterie.v1.meetings_pb2 import Meeting, WatchMeetingRequest
from coterie.v1.runs_pb2 import DETAIL_OUTCOME, Run, RunEvent, StartRunRequest, WatchRunRequest

M = TypeVar("M", bound=Message)
Body = bytes | AsyncIterator[bytes]


class _Http:
    def __init__(self, login: Login) -> None:
        self._login = login

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        # aiohttp's own context is made at import, and would miss an SSL_CERT_FILE that is set later.
        secure = self._login.url.startswith("https")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=secure and ssl.create_default_context())
        )

    @asynccontextmanager
    async def _post(self, path: str, content_type: str, body: Body) -> AsyncIterator[aiohttp.ClientResponse]:
        url, headers = self._login.url, self._login.headers(content_type)
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=connect.patience(path))
        try:
            async with self.session.post(
                url + path, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200 or response.content_type != content_type:
                    raise connect.refusal(
                        url, response.status, await response.read(), response.headers.get("Retry-After")
                    )
                yield response
        except (aiohttp.ClientError, asyncio.IncompleteReadError) as error:
            raise connect.unreachable(url, error) from None

    async def unary(self, path: str, request: Message, kind: type[M]) -> M:
        async with self._post(path, "application/proto", request.SerializeToString()) as response:
            return kind.FromString(await response.read())

    async def _exchange(self, path: str, body: Body, kind: type[M]) -> AsyncGenerator[M, None]:
        async with self._post(path, "application/connect+proto", body) as response:
            while True:
                flags, length = connect.HEADER.unpack(await response.content.readexactly(connect.HEADER.size))
                data = await response.content.readexactly(length)
                if flags & connect.END:
                    await response.content.read()
                    connect.check_end(data)
                    return
                yield kind.FromString(data)

    def stream(self, path: str, request: Message, kind: type[M]) -> AsyncGenerator[M, None]:
        return self._exchange(path, connect.envelope(request.SerializeToString()), kind)

    async def upload(self, path: str, requests: Iterable[Message], kind: type[M]) -> M:
        async def body() -> AsyncIterator[bytes]:
            for request in requests:
                yield connect.envelope(request.SerializeToString())

        (response,) = [response async for response in self._exchange(path, body(), kind)]
        return response


class AsyncClient:
    """As `coterie.client.Client`, with coroutines."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.login = resolve(url, token)
        self._http = _Http(self.login)
        self.access = services.AsyncAccessService(self._http)
        self.agents = services.AsyncAgentService(self._http)
        self.budgets = services.AsyncBudgetService(self._http)
        self.meetings = services.AsyncMeetingService(self._http)
        self.teams = services.AsyncTeamService(self._http)
        self.memory = services.AsyncMemoryService(self._http)
        self.proposals = services.AsyncProposalService(self._http)
        self.files = services.AsyncFileService(self._http)
        self.organization = services.AsyncOrganizationService(self._http)
        self.people = services.AsyncPeopleService(self._http)
        self.providers = services.AsyncProviderService(self._http)
        self.runner = services.AsyncRunnerService(self._http)

    async def run(self, agent: str, text: str, *, session: str = "", request_id: str = "") -> Run:
        request = StartRunRequest(agent=agent, text=text, session=session, request_id=request_id, detail=DETAIL_OUTCOME)
        return [event async for event in self.events(request)][-1].finished

    async def events(self, request: StartRunRequest | WatchRunRequest) -> AsyncGenerator[RunEvent, None]:
        follower = Follower(request)
        while follower.finished is None:
            ask = follower.request
            responses = self.runner.start_run(ask) if isinstance(ask, StartRunRequest) else self.runner.watch_run(ask)
            try:
                async with aclosing(responses):
                    async for response in responses:
                        for event in follower.take(response.update):
                            yield event
            except CoterieError as error:
                await asyncio.sleep(follower.patience.pause_after(error))

    async def meeting_updates(self, meeting: str, *, after: int = 0) -> AsyncGenerator[Meeting, None]:
        request, patience = WatchMeetingRequest(id=meeting, after=after), Patience()
        while True:
            try:
                async with aclosing(self.meetings.watch_meeting(request)) as responses:
                    async for update in (r.update async for r in responses if r.HasField("update")):
                        patience.renew()
                        request.after += len(update.turns)
                        yield update
                return
            except CoterieError as error:
                await asyncio.sleep(patience.pause_after(error))

    async def close(self) -> None:
        await self._http.session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
