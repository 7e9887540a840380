"""Merges the streams of a run and of its descendants."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from coterie.errors import Code, CoterieError
from coterie.rpc.routing import finished
from coterie.v1.runs_pb2 import Cursor, Update

Updates = AsyncGenerator[Update, None]
Watch = Callable[[str], Updates]


async def with_descendants(top: Updates, watch: Watch, cursor: Cursor, running: Iterable[str] = ()) -> Updates:
    """A child's events come after the `child` event that names it, and before the result of its call.

    `cursor` is where the top run's watcher is, and `running` the children that it already knows of.
    """
    merged: asyncio.Queue[Update | Exception] = asyncio.Queue(maxsize=16)
    tasks: dict[str, asyncio.Task[None]] = {}

    # Shown while the top run lasts, but not waited for.
    left: set[str] = set()

    def follow(run: str, updates: Updates | None = None) -> None:
        if run not in tasks:
            tasks[run] = asyncio.create_task(relay(run, updates or watch(run)))

    async def relay(run: str, updates: Updates) -> None:
        children: dict[str, str] = {}
        try:
            async with aclosing(updates):
                async for update in updates:
                    last = update.events[-1]
                    if last.tool_result.call_id in children:
                        await tasks[children.pop(last.tool_result.call_id)]
                    if not run and finished(update):
                        await asyncio.gather(*(task for other, task in tasks.items() if other and other not in left))
                    for event in update.events:
                        event.run = run
                    await merged.put(update)
                    if last.child.run:
                        if last.child.background or run in left:
                            left.add(last.child.run)
                        if not last.child.background:
                            children[last.child.call_id] = last.child.run
                        follow(last.child.run)
        except Exception as error:
            # The reader of a shared run may have no role on an agent that it delegated to.
            if not (run and isinstance(error, CoterieError) and error.code is Code.NOT_FOUND):
                await merged.put(error)

    follow("", top)
    for child in running:
        follow(child)
    try:
        while True:
            update = await merged.get()
            if isinstance(update, Exception):
                raise update
            of_top = not update.events[-1].run
            cursor = update.cursor if of_top else cursor
            yield Update(events=update.events, cursor=cursor)
            if of_top and finished(update):
                return
    finally:
        for task in tasks.values():
            task.cancel()
