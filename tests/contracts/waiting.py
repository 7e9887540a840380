import asyncio

import pytest

from coterie.errors import Code, CoterieError

PATIENCE = 20


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def never(awaitable, seconds):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable


async def once_available(call):
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                return await call()
            except CoterieError as error:
                assert error.code == Code.UNAVAILABLE
                await asyncio.sleep(0.05)


async def refusal(awaitable, code):
    with pytest.raises(CoterieError) as caught:
        await soon(awaitable)
    assert caught.value.code == code, caught.value.message
    return caught.value.message
