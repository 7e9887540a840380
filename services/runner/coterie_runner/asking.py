"""One answer from an agent's models: retries with backoff, then its fallbacks."""

import asyncio
import math
import random

from coterie import budgets
from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_LENGTH, Reply
from coterie.rpc.calling import patiently
from coterie.runs import tokens
from coterie.v1.budgets_pb2 import UNIT_USD
from coterie.v1.runs_pb2 import Usage
from coterie_runner import prices
from coterie_runner.endpoints import HOW_TO_ADD, Choice, Endpoint
from coterie_runner.ledger import Exhausted, Reservation
from coterie_runner.providers.interface import Fault, ModelError, Request
from coterie_runner.state import calls_of, text_of, weight
from coterie_runner.turn import RunFailed, Turn

# A rough figure for prose and code, on the cautious side.
BYTES_PER_TOKEN = 3.5
# What is reserved for a call is more than it is likely to use.
_RESERVED_BYTES_PER_TOKEN = 2
_RESERVED_OUTPUT_TOKENS = 16_384
_ATTEMPTS = 4
_ATTEMPTS_WITH_FALLBACK = 3
# A provider that says when to come back is up, so it gets more tries.
_ATTEMPTS_WHEN_TOLD = 8
_FIRST_BACKOFF_SECONDS = 0.4
_LONGEST_PAUSE = 300
_LONGEST_PAUSE_WITH_FALLBACK = 10


class Overflow(Exception):
    """The request does not fit the model's context window."""


def request_bytes(request: Request) -> int:
    tools = sum(len(tool.description) + len(tool.schema) for tool in request.tools)
    return len(request.prompt) + len(request.instructions) + tools + sum(map(weight, request.messages))


async def ask(turn: Turn, request: Request, *, shown: bool, can_shrink: bool) -> Reply:
    """`shown` streams the text to watchers. With `can_shrink`, a request that is too long raises Overflow."""
    endpoints = turn.equipment.endpoints
    references = endpoints.references(turn.agent)
    if not references:
        raise RunFailed(endpoints.none_configured())
    failures = []
    for reference, fallback in zip(references, [*references[1:], None], strict=True):
        try:
            return await _ask_one(turn, endpoints.choose(reference), request, shown, fallback is not None)
        except ModelError as error:
            if error.fault is Fault.OVERFLOW and can_shrink:
                raise Overflow from None
            failures.append(f"{reference}: {error.message}")
            too_long = error.fault is Fault.OVERFLOW
            if fallback or error.usage or (turn.live.draft and turn.live.draft.text):
                await turn.notice(failures[-1] + (f"; falling back to {fallback}" if fallback else ""), error.usage)
    if too_long:
        fix = "Shorten the message or config/context/, or use a model with a larger context window."
    else:
        fix = f"An admin can mend a provider with `coterie provider update`, or add one with {HOW_TO_ADD}."
    raise RunFailed(f"no model answered ({'; '.join(failures)}). {fix}", too_long=too_long)


async def _ask_one(turn: Turn, choice: Choice, request: Request, shown: bool, has_fallback: bool) -> Reply:
    pauses = turn.equipment.pauses
    endpoint = await turn.equipment.endpoints.open(choice)
    attempt = 0
    while True:
        if (pause := pauses.remaining(endpoint.key_id)) > 0:
            if pause > (_LONGEST_PAUSE_WITH_FALLBACK if has_fallback else _LONGEST_PAUSE):
                raise ModelError(Fault.TRANSIENT, f"it is rate-limited for another {math.ceil(pause)} s")
            await pauses.wait(endpoint.key_id)
        attempt += 1
        try:
            return await _attempt(turn, choice, endpoint, request, shown)
        except ModelError as error:
            turn.equipment.metrics.model_calls.labels(choice.provider.name, error.fault.name.lower()).inc()
            if error.retry_after and error.fault is Fault.TRANSIENT:
                await pauses.announce(endpoint.key_id, error.retry_after)
            most = _ATTEMPTS_WITH_FALLBACK if has_fallback else _ATTEMPTS_WHEN_TOLD if error.retry_after else _ATTEMPTS
            if error.fault is not Fault.TRANSIENT or attempt >= most:
                raise
            await turn.notice(f"{choice}: {error.message}; trying again", error.usage)
            if not error.retry_after:
                await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, 4) * random.uniform(0.6, 1))


async def _attempt(turn: Turn, choice: Choice, endpoint: Endpoint, request: Request, shown: bool) -> Reply:
    """Reserves against the budgets, calls the model, and settles whatever comes of it."""
    ledger, user, spec = turn.equipment.ledger, turn.user, turn.agent.spec
    reservation = await _reserve(turn, choice, request)
    usage = None
    try:
        reply = await _stream(turn, choice, endpoint, request, shown)
        usage = reply.usage
        return reply
    except ModelError as error:
        usage = error.usage
        raise
    except asyncio.CancelledError:
        draft = turn.live.draft if shown else None
        usage = turn.live.interrupted = _estimate(request, len(draft.text) if draft else 0)
        raise
    finally:
        if usage is not None:
            prices.set_cost(usage, choice.provider, choice.model)
        key = (budgets.today(), spec.name, user.name, spec.department, str(choice))
        turn.warnings += ledger.settle(reservation, key, usage)


async def _check_tree(turn: Turn) -> None:
    run, allowance = turn.state.run, turn.state.allowance
    if allowance is not None and allowance <= 0:
        raise RunFailed("the run has used up its share of its meeting's tokens", over_budget=True)
    used = tokens(run.usage)
    if run.root or run.children or run.meetings:
        used = await patiently(lambda: turn.equipment.records.tree_tokens(run.root or run.id))
    if used >= budgets.tree_tokens(turn.equipment.directory):
        raise RunFailed("the token budget of this run tree is used up; `coterie budgets` shows it", over_budget=True)


async def _reserve(turn: Turn, choice: Choice, request: Request) -> Reservation:
    await _check_tree(turn)
    if not (caps := budgets.covering(turn.equipment.directory, turn.user, turn.agent)):
        return []
    output = prices.settings_of(choice.provider, choice.model).max_output_tokens or _RESERVED_OUTPUT_TOKENS
    most = Usage(input_tokens=request_bytes(request) // _RESERVED_BYTES_PER_TOKEN + 1, output_tokens=output)
    prices.set_cost(most, choice.provider, choice.model)
    if not most.HasField("cost_usd") and (money := next((cap for cap in caps if cap.unit == UNIT_USD), None)):
        fix = "`coterie provider update --input-price --output-price` gives it one"
        raise ModelError(Fault.PERMANENT, f"its price is unknown, so {budgets.describe(money)} rules it out; {fix}")
    try:
        return await turn.equipment.ledger.reserve(caps, most)
    except Exhausted as exhausted:
        raise RunFailed(str(exhausted), over_budget=True) from None


async def _stream(turn: Turn, choice: Choice, endpoint: Endpoint, request: Request, shown: bool) -> Reply:
    live, provider, metrics = turn.live, choice.provider, turn.equipment.metrics
    draft = live.begin_draft() if shown else None
    limit = prices.settings_of(provider, choice.model).max_output_tokens or None
    reply = await endpoint.adapter.stream(choice.model, request, limit, live.add_text if shown else lambda _: None)
    if not reply.HasField("usage") or not reply.usage.input_tokens + reply.usage.output_tokens:
        reply.usage.CopyFrom(_estimate(request, sum(part.ByteSize() for part in reply.parts)))
    if reply.stop in (STOP_DONE, STOP_LENGTH) and not calls_of(reply) and not text_of(reply).strip():
        if reply.stop == STOP_LENGTH:
            raise ModelError(Fault.PERMANENT, "it reached its output limit before it answered", usage=reply.usage)
        raise ModelError(Fault.TRANSIENT, "its answer was empty", usage=reply.usage)
    reply.attempt = draft.attempt if draft else ""
    metrics.model_calls.labels(provider.name, "ok").inc()
    metrics.tokens.labels(provider.name, "input").inc(reply.usage.input_tokens)
    metrics.tokens.labels(provider.name, "output").inc(reply.usage.output_tokens)
    return reply


def _estimate(request: Request, output_bytes: int) -> Usage:
    tokens = (math.ceil(size / BYTES_PER_TOKEN) for size in (request_bytes(request), output_bytes))
    return Usage(input_tokens=next(tokens), output_tokens=next(tokens), estimated=True)
