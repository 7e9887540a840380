"""Keeps silent streams alive, for proxies that would close them and for clients that watch for a frozen gateway."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web

from coterie.connect import HEARTBEAT_SECONDS


class Heartbeat:
    def __init__(self) -> None:
        self._streams: dict[web.StreamResponse, bytes] = {}

    @contextmanager
    def on(self, response: web.StreamResponse, beat: bytes) -> Iterator[None]:
        """Nothing is sent for an empty `beat`."""
        self._streams[response] = beat
        try:
            yield
        finally:
            del self._streams[response]

    async def run(self) -> None:
        """One timer for all streams. A stream whose client has stopped reading must not hold up the others."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for response, beat in list(self._streams.items()):
                with suppress(ConnectionError, TimeoutError):
                    async with asyncio.timeout(0):
                        if beat and response.prepared and response in self._streams:
                            await response.write(beat)
