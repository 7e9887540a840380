"""Sessions that have work and no owner are offered on a queue, and hosts take them as they have room."""

import asyncio
from contextlib import suppress

from coterie.bus.interface import Bus
from coterie.errors import CoterieError
from coterie.internal.v1.hosts_pb2 import AdoptRequest
from coterie_runner.host import Host

QUEUE = "wakeups"


async def take_wakeups(host: Host, bus: Bus) -> None:
    while not host.admission.closed:
        if not host.admission.has_room:
            await asyncio.sleep(0.1)
            continue
        job = await bus.take(QUEUE)
        # The records are the outbox: what is not taken now is offered again.
        with suppress(CoterieError):
            await asyncio.gather(*map(host.adopt, AdoptRequest.FromString(job.data).sessions))
        await job.acknowledge()
