"""The blocking client, on the standard library's HTTP so that the command starts quickly."""

import http.client
import select
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar
from urllib.parse import urlsplit

from google.protobuf.message import Message

from coterie import connect
from coterie.client.following import Follower, Patience
from coterie.client.login import Login, resolve
from coterie.errors import CoterieError
from coterie.v1 import services
from coterie.v1.meetings_pb2 import Meeting, WatchMeetingRequest
from coterie.v1.runs_pb2 import DETAIL_OUTCOME, Run, RunEvent, StartRunRequest, WatchRunRequest

M = TypeVar("M", bound=Message)

_CONNECT_SECONDS = 10


class _Http:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._address = urlsplit(login.url)
        self._idle: list[http.client.HTTPConnection] = []

    def _connection(self) -> http.client.HTTPConnection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            closed_by_server = select.poll()
            closed_by_server.register(connection.sock, select.POLLIN)
            if not closed_by_server.poll(0):
                return connection
            connection.close()
        kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._address.netloc, timeout=_CONNECT_SECONDS)
        connection.connect()
        return connection

    @contextmanager
    def _post(self, path: str, content_type: str, body: bytes | Iterable[bytes]) -> Iterator[http.client.HTTPResponse]:
        url = self._login.url
        connection = None
        try:
            connection = self._connection()
            connection.sock.settimeout(connect.patience(path))
            connection.request("POST", self._address.path + path, body, self._login.headers(content_type))
            response = connection.getresponse()
            if response.status != 200 or response.getheader("Content-Type") != content_type:
                raise connect.refusal(url, response.status, response.read(), response.getheader("Retry-After"))
            yield response
            response.read()
            if connection.sock:
                self._idle.append(connection)
                connection = None
        except (OSError, http.client.HTTPException) as error:
            # A file that is being uploaded may be what failed.
            if getattr(error, "filename", None):
                raise
            raise connect.unreachable(url, error) from None
        finally:
            if connection:
                connection.close()

    def unary(self, path: str, request: Message, kind: type[M]) -> M:
        with self._post(path, "application/proto", request.SerializeToString()) as response:
            return kind.FromString(response.read())

    def _exchange(self, path: str, body: bytes | Iterable[bytes], kind: type[M]) -> Generator[M, None, None]:
        with self._post(path, "application/connect+proto", body) as response:
            while len(header := response.read(connect.HEADER.size)) == connect.HEADER.size:
                flags, length = connect.HEADER.unpack(header)
                if len(data := response.read(length)) < length:
                    break
                if flags & connect.END:
                    return connect.check_end(data)
                yield kind.FromString(data)
            raise ConnectionError("the stream broke off")

    def stream(self, path: str, request: Message, kind: type[M]) -> Generator[M, None, None]:
        return self._exchange(path, connect.envelope(request.SerializeToString()), kind)

    def upload(self, path: str, requests: Iterable[Message], kind: type[M]) -> M:
        (response,) = self._exchange(path, (connect.envelope(r.SerializeToString()) for r in requests), kind)
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class Client:
    """Every service of the API, and two shortcuts for runs. Threads may share one."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.login = resolve(url, token)
        self._http = _Http(self.login)
        self.access = services.AccessService(self._http)
        self.agents = services.AgentService(self._http)
        self.budgets = services.BudgetService(self._http)
        self.meetings = services.MeetingService(self._http)
        self.teams = services.TeamService(self._http)
        self.memory = services.MemoryService(self._http)
        self.proposals = services.ProposalService(self._http)
        self.files = services.FileService(self._http)
        self.organization = services.OrganizationService(self._http)
        self.people = services.PeopleService(self._http)
        self.providers = services.ProviderService(self._http)
        self.runner = services.RunnerService(self._http)

    def run(self, agent: str, text: str, *, session: str = "", request_id: str = "") -> Run:
        """Runs an agent to the end. A run that failed is returned, not raised: look at its status."""
        request = StartRunRequest(agent=agent, text=text, session=session, request_id=request_id, detail=DETAIL_OUTCOME)
        return list(self.events(request))[-1].finished

    def events(self, request: StartRunRequest | WatchRunRequest) -> Generator[RunEvent, None, None]:
        """Starts or watches a run, and yields its events to the end, reconnecting where it left off."""
        follower = Follower(request)
        while follower.finished is None:
            ask = follower.request
            try:
                for response in (
                    self.runner.start_run(ask) if isinstance(ask, StartRunRequest) else self.runner.watch_run(ask)
                ):
                    yield from follower.take(response.update)
            except CoterieError as error:
                time.sleep(follower.patience.pause_after(error))

    def meeting_updates(self, meeting: str, *, after: int = 0) -> Generator[Meeting, None, None]:
        """Yields a meeting at each change, with only its new turns, to its end. It reconnects where it left off."""
        request, patience = WatchMeetingRequest(id=meeting, after=after), Patience()
        while True:
            try:
                for update in (r.update for r in self.meetings.watch_meeting(request) if r.HasField("update")):
                    patience.renew()
                    request.after += len(update.turns)
                    yield update
                return
            except CoterieError as error:
                time.sleep(patience.pause_after(error))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
