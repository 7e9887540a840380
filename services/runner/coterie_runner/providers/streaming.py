"""Makes one call through a vendor's SDK and reads the answer as it comes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

import aiohttp
import httpx2

from coterie import vendors
from coterie.internal.v1.journal_pb2 import Reply
from coterie_runner.beat import until_next_beat
from coterie_runner.providers import faults
from coterie_runner.providers.decoding import Decoder
from coterie_runner.providers.interface import Fault, ModelError

# How long a body may stay open after the stop reason, when the usage is still to come, and after the end marker.
USAGE_SECONDS = 5.0
CLOSE_SECONDS = 0.25

# Watchers get text ten times a second, so a stream that trickles is read no more often than that.
_TRICKLE_SECONDS = 0.2
_TRICKLE_READS = 4
_SMALL_READ_BYTES = 8192

_BROKEN = (httpx2.RequestError, aiohttp.ClientError, OSError)


@dataclass(frozen=True, slots=True)
class Caller:
    provider: str
    key: str
    sdk_error: type[Exception]
    """The base of the SDK's errors. Those for a status have a `response`."""

    async def call(
        self, model: str, post: Awaitable[httpx2.Response], decoder: Decoder, on_text: Callable[[str], None]
    ) -> Reply:
        try:
            await self._read(await self._open(post), decoder, on_text)
            reply = decoder.reply()
        except ModelError as error:
            # Not chained, because the errors behind this one may quote the key.
            message = vendors.presentable(error.message, self.key)
            raise ModelError(error.fault, message, retry_after=error.retry_after, usage=decoder.usage) from None
        reply.provider = self.provider
        reply.model = model
        return reply

    async def _open(self, post: Awaitable[httpx2.Response]) -> httpx2.Response:
        try:
            return await post
        except (self.sdk_error, ValueError, *_BROKEN) as error:
            if response := getattr(error, "response", None):
                raise faults.refused(response) from None
            if isinstance(error, ValueError) or not vendors.is_sendable(self.key):
                raise ModelError(Fault.PERMANENT, "the key or the base URL cannot be put in a request") from None
            raise ModelError(Fault.TRANSIENT, f"no answer: {vendors.connection_trouble(error)}") from None

    async def _read(self, response: httpx2.Response, decoder: Decoder, on_text: Callable[[str], None]) -> None:
        """Reads to the end of the body, which frees the connection for the next call. Leaving early closes it."""
        now = asyncio.get_running_loop().time
        first_text = 0.0
        small_reads = frames = 0
        try:
            async with aclosing(response.aiter_bytes()) as reads, asyncio.timeout(None) as patience:
                async for data in reads:
                    if text := decoder.feed(data):
                        first_text = first_text or now()
                        on_text(text)
                    if decoder.reason or decoder.ended:
                        if decoder.frames > frames:
                            frames = decoder.frames
                            patience.reschedule(now() + (CLOSE_SECONDS if decoder.ended else USAGE_SECONDS))
                    elif first_text and len(data) < _SMALL_READ_BYTES:
                        small_reads += 1
                        if small_reads >= _TRICKLE_READS and now() - first_text > _TRICKLE_SECONDS:
                            await asyncio.sleep(until_next_beat())
        except (self.sdk_error, *_BROKEN) as error:  # Includes the TimeoutError of lost patience.
            if not decoder.reason and not decoder.ended:
                raise ModelError(Fault.TRANSIENT, f"the stream broke: {vendors.connection_trouble(error)}") from None
        if text := decoder.finish():
            on_text(text)
