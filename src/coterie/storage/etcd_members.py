"""Calls to an etcd cluster: which member to ask, with which token, and when to ask again."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

from coterie.errors import Code, CoterieError, unavailable
from coterie.storage.endpoints import Endpoint, misconfigured, parse_endpoints
from coterie.tls import TlsFiles

# Long enough for an election, with a frozen member tried on the way.
_PATIENCE = 6.0
_FIRST_TIMEOUT = 1.0
_WRITE_TIMEOUT = 4.0
_TRUSTED_FOR = 0.25

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # etcd hangs up on a client that pings more often than every 5 s.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
}

# etcd's own client tells its errors apart by their text too: the status codes are shared.
_STALE_TOKEN = re.compile("invalid auth token|revision of auth store is old|user name is empty")
# In TLS 1.3 a server refuses a client's certificate after the handshake, and gRPC calls that corruption.
_BAD_TLS = re.compile("SSL_ERROR_SSL|TSI_DATA_CORRUPTED|certificate|verification", re.IGNORECASE)
_ANSWERS = {grpc.StatusCode.NOT_FOUND: Code.NOT_FOUND, grpc.StatusCode.OUT_OF_RANGE: Code.OUT_OF_RANGE}
_REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED}

T = TypeVar("T")
Request = Callable[["Member", dict[str, Any]], Awaitable[T]]
"""Makes one gRPC call on a member, passing the given options on."""


class Member:
    def __init__(self, endpoint: Endpoint, tls: TlsFiles) -> None:
        self.address = endpoint.address
        self._endpoint = endpoint
        options = list(_CHANNEL_OPTIONS.items())
        self.channel = (
            grpc.aio.secure_channel(self.address, grpc.ssl_channel_credentials(*tls.read()), options)
            if endpoint.secure
            else grpc.aio.insecure_channel(self.address, options)
        )
        self.kv = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        self.watches = rpc.WatchStub(self.channel)
        self._auth = rpc.AuthStub(self.channel)
        self._token = ""
        self._logging_in = asyncio.Lock()
        self.answered_at = float("-inf")

    @property
    def metadata(self) -> list[tuple[str, str]]:
        # With "hasleader", a member that is cut off from its cluster refuses calls and ends its streams.
        return [("hasleader", "true"), *([("token", self._token)] if self._token else [])]

    def answered_within(self, seconds: float) -> bool:
        connected = self.channel.get_state() == grpc.ChannelConnectivity.READY
        return connected and time.monotonic() - self.answered_at < seconds

    async def send(self, request: Request[T], timeout: float) -> T:
        try:
            return await self._send_with_token(request, timeout)
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, though nobody cancelled the tasks that made them.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise unavailable("the registry's store is closed") from None
            raise

    async def _send_with_token(self, request: Request[T], timeout: float) -> T:
        """Repeats a request only after etcd refused its token, in which case it had no effect."""
        if self._endpoint.user and not self._token:
            await self._log_in("", timeout)
        token = self._token
        try:
            response = await request(self, {"metadata": self.metadata, "timeout": timeout})
        except grpc.aio.AioRpcError as error:
            if not (self._endpoint.user and _STALE_TOKEN.search(error.details() or "")):
                raise
            await self._log_in(token, timeout)
            response = await request(self, {"metadata": self.metadata, "timeout": timeout})
        self.answered_at = time.monotonic()
        return response

    async def _log_in(self, stale: str, timeout: float) -> None:
        # Hashing a password is slow by design, so callers share one login.
        async with asyncio.timeout(timeout), self._logging_in:
            if self._token == stale:
                login = rpc.AuthenticateRequest(name=self._endpoint.user, password=self._endpoint.password)
                self._token = (await self._auth.Authenticate(login, metadata=[("hasleader", "true")])).token


class Members:
    """Stays with one member until it fails, then goes on to the next."""

    def __init__(self, urls: list[str], tls: TlsFiles, probe_key: bytes) -> None:
        endpoints = parse_endpoints("etcd", urls, plain="http", secure="https", port=2379)
        if any(endpoint.secure for endpoint in endpoints):
            try:
                # gRPC would report a missing or mismatched file only as a failure to connect.
                tls.client_context()
            except OSError as error:
                raise misconfigured(f"cannot load the certificate files for etcd: {error}") from error
        self._all = [Member(endpoint, tls) for endpoint in endpoints]
        self._current = self._all[0]
        self._probe = rpc.RangeRequest(key=probe_key, count_only=True)
        self._opening = True
        self.closed = False

    async def open(self) -> None:
        try:
            await self.find_working()
        except BaseException:
            await self.close()
            raise
        self._opening = False

    async def ask(self, request: Request[T]) -> T:
        """For a request that does no harm if it is made twice."""
        start = time.monotonic()
        problems: dict[Member, str] = {}
        while (spent := time.monotonic() - start) < _PATIENCE and not self.closed:
            member = self._current
            # Short at first, to get past a frozen member; longer later, in case the whole cluster is slow.
            timeout = min(max(_FIRST_TIMEOUT, spent / 2), _PATIENCE - spent)
            try:
                return await member.send(request, timeout)
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                problems[member] = self._failed(member, error)
            if len(problems) == len(self._all):
                if self._opening and all(_BAD_TLS.search(problem) for problem in problems.values()):
                    raise misconfigured(f"TLS with etcd failed; check the certificates: {problems[member]}")
                await asyncio.sleep(0.1)
        raise unavailable(f"etcd is out of reach: {'; '.join(problems.values()) or 'the store is closed'}")

    async def tell(self, request: Request[T]) -> T:
        """For a request that must not be made twice: finds a working member first, then sends it once."""
        member = self._current
        if self.closed or not member.answered_within(_TRUSTED_FOR):
            member, _ = await self.find_working()
        try:
            return await member.send(request, _WRITE_TIMEOUT)
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            raise unavailable(f"etcd did not confirm a write: {self._failed(member, error)}") from None

    async def find_working(self) -> tuple[Member, int]:
        """A member that is in touch with a quorum, and the cluster's revision."""
        return await self.ask(self._read_through_quorum)

    async def still_works(self, member: Member) -> bool:
        try:
            if not member.answered_within(_FIRST_TIMEOUT):
                await member.send(self._read_through_quorum, _FIRST_TIMEOUT)
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            self._failed(member, error)
            return False
        return True

    async def close(self) -> None:
        self.closed = True
        for member in self._all:
            await member.channel.close()

    async def _read_through_quorum(self, member: Member, options: dict[str, Any]) -> tuple[Member, int]:
        return member, (await member.kv.Range(self._probe, **options)).header.revision

    def _failed(self, member: Member, error: grpc.aio.AioRpcError | TimeoutError) -> str:
        """Raises what any other member would answer too. Otherwise moves on, and describes the problem."""
        details = "timed out"
        if isinstance(error, grpc.aio.AioRpcError):
            details = error.details() or error.code().name
            if error.code() in _ANSWERS:
                raise CoterieError(_ANSWERS[error.code()], details) from None
            if error.code() in _REFUSALS or "authentication is not enabled" in details:
                raise misconfigured(f"etcd refused; check the user, its password and its role: {details}") from None
        member.answered_at = float("-inf")
        if member is self._current:
            self._current = self._all[(self._all.index(member) + 1) % len(self._all)]
        return f"{member.address}: {details}"
