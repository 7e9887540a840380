"""Keeps a Directory in step with the registry, from another process."""

import asyncio
import logging
import time

import grpc

from coterie.directory import STALE_SECONDS, Directory
from coterie.internal.v1.registry_pb2 import WatchRequest
from coterie.internal.v1.registry_pb2_grpc import DirectoryServiceStub
from coterie.rpc.calling import Metadata
from coterie.storage.kv import Changes

log = logging.getLogger(__name__)


async def follow_registry(directory: Directory, channel: grpc.aio.Channel, credentials: Metadata) -> None:
    """Runs until it is cancelled."""
    stub = DirectoryServiceStub(channel)
    while True:
        call = stub.Watch(metadata=credentials, wait_for_ready=True)
        values: dict[str, bytes | None] = {}
        in_step = False
        try:
            async for response in call:
                values.update((r.key, r.value if r.HasField("value") else None) for r in response.records)
                if response.revision:
                    directory.apply(Changes(values, response.revision, response.snapshot))
                    values, in_step = {}, True
                if in_step:
                    directory.trusted_until = time.monotonic() + STALE_SECONDS
                if response.revision:
                    await call.write(WatchRequest(revision=response.revision))
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                log.error("The registry refuses this service: give both the same key file.")
                await asyncio.sleep(5)
        except asyncio.InvalidStateError:
            pass  # The call ended before the acknowledgement went out.
        finally:
            call.cancel()
        await asyncio.sleep(0.2)
