import asyncio
import random
from collections import Counter

import pytest

from coterie.errors import CoterieError
from coterie_runner.admission import Admission, Seat


async def ask(admission, person, count):
    seats = [Seat(admission, person) for _ in range(count)]
    tasks = [asyncio.create_task(seat.hold(first=False)) for seat in seats]
    await asyncio.sleep(0)
    return list(zip(seats, tasks, strict=True))


def holding(claims):
    return [seat for seat, _ in claims if seat.held]


async def test_one_person_may_use_all_the_room_until_another_wants_some():
    admission = Admission(capacity=4, queue_limit=100)
    flood, modest = await ask(admission, "flood", 50), await ask(admission, "modest", 5)
    assert len(holding(flood)) == 4
    for _ in range(6):
        holding(flood)[0].release()
        await asyncio.sleep(0)
    assert (len(holding(flood)), len(holding(modest))) == (2, 2)
    for _, task in flood + modest:
        task.cancel()


async def test_a_full_queue_refuses_whoever_filled_it_and_not_others():
    admission = Admission(capacity=1, queue_limit=10)
    claims = await ask(admission, "flood", 11)
    with pytest.raises(CoterieError) as refusal:
        admission.admit("flood")
    assert refusal.value.retry_after
    admission.admit("modest")
    for _, task in claims:
        task.cancel()


async def test_a_burst_in_one_turn_of_the_loop_cannot_pass_the_bound():
    admission = Admission(capacity=4, queue_limit=4)
    for _ in range(8):
        admission.admit("flood")
    with pytest.raises(CoterieError):
        admission.admit("flood")


async def test_one_persons_children_lock_nobody_else_out():
    admission = Admission(capacity=4, queue_limit=4)
    claims = await ask(admission, "lead", 100)
    admission.admit("other")
    with pytest.raises(CoterieError):
        admission.admit("lead")
    for _, task in claims:
        task.cancel()


@pytest.mark.parametrize("seed", range(20))
async def test_abandoned_starts_give_their_capacity_back(seed):
    chance, admission, claims = random.Random(seed), Admission(capacity=3, queue_limit=1000), []
    for _ in range(200):
        move = chance.random()
        if move < 0.4 or not claims:
            claims += await ask(admission, chance.choice("abc"), 1)
        else:
            seat, task = claims.pop(chance.randrange(len(claims)))
            task.cancel()
            seat.release()
        assert admission.running <= 3
    await asyncio.sleep(0.001)
    assert Counter(seat.held for seat, _ in claims) == Counter({True: admission.running, False: admission.queued})
    assert admission.running == min(3, len(claims))
    for _, task in claims:
        task.cancel()
