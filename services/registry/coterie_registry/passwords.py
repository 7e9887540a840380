"""Passwords: hashing, and the throttle on guesses."""

import asyncio
import secrets
import unicodedata
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError

from coterie import names, times
from coterie.errors import Code, CoterieError, invalid
from coterie.internal.v1.accounts_pb2 import Account
from coterie.storage.audit import event
from coterie.v1.people_pb2 import SignInResponse, User
from coterie_registry import people
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.strangers import TurnedAway

MIN_CHARS = 12
MAX_CHARS = 256
FREE_TRIES = 5
_FIRST_LOCK_SECONDS = 60
_LONGEST_LOCK_SECONDS = 15 * 60
# A hash takes 64 MB.
_HASHES_AT_ONCE = 2
_MOST_WAITING = 64
_WRONG = (
    f"the name or password is wrong, or the account is closed; after {FREE_TRIES} wrong tries "
    f"even the right password is refused for up to {_LONGEST_LOCK_SECONDS // 60} minutes"
)


def lock_seconds(tries: int) -> int:
    if tries < FREE_TRIES:
        return 0
    return min(_FIRST_LOCK_SECONDS << min(tries - FREE_TRIES, 10), _LONGEST_LOCK_SECONDS)


def _normal(password: str) -> str:
    """Keyboards differ in how they spell an accent."""
    return unicodedata.normalize("NFKC", password)


class Passwords:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._hasher = PasswordHasher()
        self._slots = asyncio.Semaphore(_HASHES_AT_ONCE)
        # A caller who leaves frees their slot while their hash goes on, so the threads are limited too.
        self._threads = ThreadPoolExecutor(_HASHES_AT_ONCE)
        self._waiting = 0
        self._decoy = ""

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        if self._waiting >= _MOST_WAITING:
            raise CoterieError(Code.RESOURCE_EXHAUSTED, "too many sign-ins at once; try again", retry_after=2)
        self._waiting += 1
        try:
            async with self._slots:
                yield
        finally:
            self._waiting -= 1

    async def _hash(self, password: str) -> str:
        return await asyncio.wrap_future(self._threads.submit(self._hasher.hash, _normal(password)))

    async def _matches(self, stored: str, password: str) -> bool:
        typed = _normal(password[: 4 * MAX_CHARS])
        try:
            return await asyncio.wrap_future(self._threads.submit(self._hasher.verify, stored, typed))
        except VerifyMismatchError:
            return False

    async def _count_try(self, name: str) -> Account:
        """A try is counted before it is judged, so that guesses sent at once get no more tries."""
        if name not in self._hub.directory.users:
            raise TurnedAway(_WRONG, "no such person")

        async def decide(change: Edit) -> Account:
            user = await people.read_user(self._hub, change, name)
            account = await people.read_account(change, user)
            if user.deactivated or not account.password_hash:
                raise TurnedAway(_WRONG, "deactivated" if user.deactivated else "no password is set", name)
            if account.locked_until.seconds > times.now().seconds:
                raise TurnedAway(_WRONG, "locked after too many tries", name)
            account.tries += 1
            if seconds := lock_seconds(account.tries):
                account.locked_until.CopyFrom(times.now(seconds))
            people.put_account(change, user, account)
            return account

        return await edit(self._hub, decide)

    async def _check(self, name: str, password: str) -> str:
        """Returns the hash that matched. Every refusal costs a hash, so that its speed does not give its cause."""
        async with self._slot():
            self._decoy = self._decoy or await self._hash(secrets.token_hex())
            try:
                account = await self._count_try(name)
            except TurnedAway:
                await self._matches(self._decoy, password)
                raise
            if not await self._matches(account.password_hash, password):
                raise TurnedAway(_WRONG, f"a wrong password, {account.tries} in a row", name)
            return account.password_hash

    async def _accept(self, change: Edit, user: User, checked: str, keep: str) -> None:
        """Ends the count of tries, unless the password changed or the account closed since it was checked."""
        account = await people.read_account(change, user)
        if user.deactivated or account.password_hash != checked:
            raise TurnedAway(_WRONG, "the account changed meanwhile", user.name)
        account.password_hash, account.tries = keep, 0
        account.ClearField("locked_until")
        people.put_account(change, user, account)

    async def sign_in(self, name: str, password: str) -> SignInResponse:
        name = names.canonical(name)
        checked = await self._check(name, password)

        async def decide(change: Edit) -> SignInResponse:
            user = await people.read_user(self._hub, change, name)
            await self._accept(change, user, checked, checked)
            return SignInResponse(user=user, token=people.sign_in(self._hub, change, user, "password"))

        return await edit(self._hub, decide)

    async def set(self, name: str, token_digest: str, password: str, current: str | None) -> None:
        """`current` is None for someone who has no password."""
        if not MIN_CHARS <= len(password) <= MAX_CHARS:
            raise invalid(f"a password must have {MIN_CHARS} to {MAX_CHARS} characters")
        if current == "":
            raise invalid("the current password is needed; if it is lost, the operator can run `coterie recover`")
        checked = "" if current is None else await self._check(name, current)
        async with self._slot():
            new = await self._hash(password)

        async def decide(change: Edit) -> None:
            user, _ = await people.token_holder(self._hub, change, token_digest)
            await self._accept(change, user, checked, new)
            change.audit(event(name, "password.set", name))

        await edit(self._hub, decide)
