"""A connection to NATS that is made again, for ever, whenever it is lost."""

import asyncio
import logging
import ssl
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.errors import SecureConnWantedError

from coterie.errors import Code, CoterieError, unavailable
from coterie.storage.endpoints import Endpoint, misconfigured, parse_endpoints
from coterie.tls import TlsFiles

log = logging.getLogger(__name__)

TIMEOUT = 3
FAILURES = (NatsError, OSError)
"""What a call raises if the server is gone, slow or unwilling. Timeouts are among them."""

_PING_SECONDS = 2
_RETRY_SECONDS = 0.25


class Connection:
    """One TCP connection. What is known about a server goes with it, as the next may find the server wiped."""

    def __init__(self) -> None:
        self.client = Client()
        self.lost: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.declared_queues: set[str] = set()
        self._error: Exception | None = None

    async def open(self, endpoint: Endpoint, context: ssl.SSLContext | None) -> None:
        try:
            await self.client.connect(
                f"nats://{endpoint.address}",
                name="coterie",
                tls=context if endpoint.secure else None,
                user=endpoint.user if endpoint.password else None,
                password=endpoint.password or None,
                token=None if endpoint.password else endpoint.user or None,
                error_cb=self._on_error,
                closed_cb=self._on_closed,
                connect_timeout=TIMEOUT,
                # The client's own reconnection gives up after some server errors, and replays stale messages.
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                # With a limit, publishing to a frozen server would wait instead of dropping.
                pending_size=0,
            )
            if not self.client.is_connected:
                raise ConnectionResetError("the server hung up")
        except FAILURES as error:
            raise _explain(endpoint, self._error or error, greeted=self.client.client_id is not None) from None

    async def hold(self) -> None:
        """Returns once the connection has closed or the server has stopped answering."""
        with suppress(*FAILURES):
            while not (await asyncio.wait([self.lost], timeout=_PING_SECONDS))[0] and self.client.is_connected:
                async with asyncio.timeout(2 * TIMEOUT):
                    await self.client.flush(TIMEOUT)

    async def close(self) -> None:
        await self._on_closed()
        with suppress(*FAILURES):
            async with asyncio.timeout(1):
                await self.client.close()

    async def _on_error(self, error: Exception) -> None:
        self._error = error
        if self.client.is_connected:
            log.warning("NATS reported: %s", error)

    async def _on_closed(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)


def _explain(endpoint: Endpoint, error: Exception, *, greeted: bool) -> CoterieError:
    where = f"NATS at {endpoint.address}"
    if "authorization violation" in str(error).lower():
        return misconfigured(f"{where} refused the credentials; check the user and password, or the token")
    # In TLS 1.3 a server refuses a certificate after the handshake, and its reset can overtake its reason.
    hung_up = endpoint.secure and greeted and isinstance(error, ConnectionError)
    if hung_up or isinstance(error, ssl.SSLError | SecureConnWantedError):
        return misconfigured(f"TLS with {where} failed; check the certificates, and tls:// in the URL: {error}")
    return unavailable(f"{where} is out of reach: {str(error) or 'timed out'}")


class Link:
    def __init__(self, urls: list[str], tls: TlsFiles) -> None:
        self._endpoints = parse_endpoints("NATS", urls, plain="nats", secure="tls", port=4222)
        try:
            self._context = tls.client_context() if any(each.secure for each in self._endpoints) else None
        except OSError as error:
            raise misconfigured(f"cannot load the certificate files for NATS: {error}") from error
        self._connection: Connection | None = None
        self._changed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def current(self) -> Connection | None:
        connection = self._connection
        return connection if connection and connection.client.is_connected and not connection.lost.done() else None

    async def open(self) -> None:
        """Raises if the settings are refused, but not if NATS is merely out of reach."""
        # A server that dies in mid-handshake looks like one that refuses, but not twice.
        for confirming in (False, True):
            try:
                await self._connect()
            except CoterieError as error:
                if error.code != Code.UNAVAILABLE:
                    if confirming:
                        raise
                    continue
            break
        self._keeping = asyncio.create_task(self._keep())

    async def wait(self) -> Connection:
        while not (connection := self.current):
            if self._closed:
                raise unavailable("the bus is closed")
            self._changed.clear()
            await self._changed.wait()
        return connection

    async def close(self) -> None:
        self._closed = True
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])
        if self._connection:
            await self._connection.close()
        self._changed.set()

    async def _connect(self) -> None:
        problems = []
        for endpoint in list(self._endpoints):
            # The one that is tried goes last, so that after a loss the others come first.
            self._endpoints.append(self._endpoints.pop(0))
            connection = Connection()
            try:
                await connection.open(endpoint, self._context)
            except BaseException as error:
                await connection.close()
                if not isinstance(error, CoterieError):
                    raise
                problems.append(error)
            else:
                self._connection = connection
                self._changed.set()
                return
        raise next((problem for problem in problems if problem.code != Code.UNAVAILABLE), problems[0])

    async def _keep(self) -> None:
        reported = None
        # The client can swallow a cancellation, so the flag is what ends this loop.
        while not self._closed:
            if self._connection:
                await self._connection.hold()
                await self._connection.close()
                self._connection = None
                log.warning("lost the connection to NATS")
                reported = None
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                await self._connect()
            except CoterieError as error:
                if error.code != reported:
                    log.warning("%s; still trying", error)
                reported = error.code
