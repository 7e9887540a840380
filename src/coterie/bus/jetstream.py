"""The bus on NATS: core messages for subjects, and one JetStream work queue for each queue of jobs."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Self
from urllib.parse import quote

from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DiscardPolicy, RetentionPolicy, StreamConfig
from nats.js.errors import APIError, NoStreamResponseError

from coterie.bus.interface import Job
from coterie.bus.nats_link import FAILURES, TIMEOUT, Connection, Link
from coterie.bus.rules import MAX_JOBS, Backlog, check
from coterie.errors import CoterieError, unavailable
from coterie.tls import TlsFiles

log = logging.getLogger(__name__)

_CONSUMER = "workers"
_PULL_SECONDS = 5
_RETRY_SECONDS = 0.25
_MAX_UNSENT_BYTES = 8 * 1024 * 1024
_STREAM_EXISTS = 10058
_PULL_EXPIRED = "408"


class NatsBus:
    """A Bus for a cluster. Installations that share a NATS account need different prefixes."""

    def __init__(self, link: Link, prefix: str, redeliver_after: float) -> None:
        self._link = link
        self._prefix = prefix
        self._redeliver_after = redeliver_after

    @classmethod
    async def open(
        cls, urls: list[str], tls: TlsFiles, *, prefix: str = "coterie", redeliver_after: float = 30
    ) -> Self:
        """Raises FAILED_PRECONDITION for bad credentials or certificates. If NATS is down, connects later."""
        check(prefix)
        link = Link(urls, tls)
        await link.open()
        return cls(link, prefix, redeliver_after)

    async def publish(self, subject: str, data: bytes) -> None:
        check(subject, data)
        if connection := self._link.current:
            await _send(connection, self._live(subject), data)

    @asynccontextmanager
    async def subscribe(self, subject: str) -> AsyncIterator[AsyncIterator[bytes]]:
        check(subject)
        backlog = Backlog()
        tried = asyncio.Event()

        async def deliver(message: Msg) -> None:
            backlog.offer(message.data)

        async def stay_subscribed() -> None:
            with suppress(CoterieError):
                while True:
                    if not self._link.current:
                        tried.set()
                    connection = await self._link.wait()
                    with suppress(*FAILURES):
                        async with _listening(connection, self._live(subject), deliver):
                            # The round trip proves that the server has the subscription.
                            with suppress(*FAILURES):
                                await connection.client.flush(TIMEOUT)
                            tried.set()
                            await asyncio.wait([connection.lost])

        staying = asyncio.create_task(stay_subscribed())
        try:
            await tried.wait()
            yield backlog
        finally:
            staying.cancel()

    async def enqueue(self, queue: str, job_id: str, data: bytes) -> None:
        check(queue, data)
        if not (connection := self._link.current):
            raise unavailable("NATS is out of reach")
        jetstream = connection.client.jetstream(timeout=TIMEOUT)
        try:
            for deleted_meanwhile in (False, True):
                await self._declare(connection, queue)
                try:
                    await jetstream.publish(self._jobs(queue), data, headers={"Nats-Msg-Id": quote(job_id)})
                    return
                except NoStreamResponseError:
                    connection.declared_queues.discard(queue)
                    if deleted_meanwhile:
                        raise
        except FAILURES as error:
            raise unavailable(f"JetStream did not take the job: {error}") from None

    async def take(self, queue: str) -> Job:
        check(queue)
        warned = False
        while True:
            connection = await self._link.wait()
            try:
                await self._declare(connection, queue)
                if job := await self._pull(connection, queue):
                    return job
                warned = False
            except FAILURES as error:
                connection.declared_queues.discard(queue)
                if not warned and self._link.current is connection:
                    log.warning("cannot take from the JetStream queue %s: %s; still trying", queue, error)
                    warned = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        await self._link.close()

    def _live(self, subject: str) -> str:
        return f"{self._prefix}.live.{subject}"

    def _jobs(self, queue: str) -> str:
        return f"{self._prefix}.jobs.{queue}"

    def _stream(self, queue: str) -> str:
        return f"{self._prefix}-{queue}"

    async def _declare(self, connection: Connection, queue: str) -> None:
        if queue in connection.declared_queues:
            return
        manager = connection.client.jsm(timeout=TIMEOUT)
        stream = StreamConfig(
            name=self._stream(queue),
            subjects=[self._jobs(queue)],
            retention=RetentionPolicy.WORK_QUEUE,
            max_msgs=MAX_JOBS,
            discard=DiscardPolicy.NEW,
            duplicate_window=120,
        )
        try:
            await manager.add_stream(stream)
        except APIError as error:
            # An operator may have changed the stream, to give it replicas for example.
            if error.err_code != _STREAM_EXISTS:
                raise
        # Unlike the client's pull_subscribe, this call also updates a consumer that exists.
        consumer = ConsumerConfig(
            durable_name=_CONSUMER,
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=self._redeliver_after,
            max_ack_pending=MAX_JOBS,
        )
        await manager.add_consumer(self._stream(queue), consumer)
        connection.declared_queues.add(queue)

    async def _pull(self, connection: Connection, queue: str) -> Job | None:
        """Asks for one job, on an inbox of its own: no state is left to stall, and nothing is fetched ahead."""
        answer: asyncio.Future[Msg] = asyncio.get_running_loop().create_future()

        async def deliver(message: Msg) -> None:
            if not answer.done():
                answer.set_result(message)

        inbox = connection.client.new_inbox()
        request = json.dumps({"batch": 1, "expires": _PULL_SECONDS * 10**9}).encode()
        try:
            async with _listening(connection, inbox, deliver):
                subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream(queue)}.{_CONSUMER}"
                await connection.client.publish(subject, request, reply=inbox)
                await asyncio.wait(
                    [answer, connection.lost], timeout=_PULL_SECONDS + TIMEOUT, return_when=asyncio.FIRST_COMPLETED
                )
        except asyncio.CancelledError:
            if answer.done() and answer.result().reply:
                await _send(connection, answer.result().reply, b"-NAK")
            raise
        if not answer.done():
            raise TimeoutError("no answer")
        message = answer.result()
        if message.reply:
            # Never on a later connection: after a wipe, the same reply subject may stand for another job.
            return Job(message.data, lambda: _send(connection, message.reply, b"+ACK"))
        status = message.headers or {}
        if status.get("Status") != _PULL_EXPIRED:
            raise ConnectionError(f"the server answered {status}")
        return None


async def _send(connection: Connection, subject: str, data: bytes) -> None:
    """Never waits for the server and never raises."""
    if connection.client.pending_data_size < _MAX_UNSENT_BYTES:
        with suppress(*FAILURES):
            await connection.client.publish(subject, data)


@asynccontextmanager
async def _listening(
    connection: Connection, subject: str, deliver: Callable[[Msg], Awaitable[None]]
) -> AsyncIterator[None]:
    subscription = await connection.client.subscribe(subject, cb=deliver)
    try:
        yield
    finally:
        with suppress(*FAILURES):
            await subscription.unsubscribe()
