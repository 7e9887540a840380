"""What the registry keeps about a person, and the rules for changing it: their record, account and tokens."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from coterie import access, limits, names, times
from coterie.directory import expired
from coterie.errors import Code, CoterieError, not_found
from coterie.internal.v1.accounts_pb2 import Account
from coterie.keys import hashed, new_secret
from coterie.storage.audit import event
from coterie.storage.kv import MAX_OPERATIONS
from coterie.v1.people_pb2 import PlatformRole, Token, User
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub

ROLES = names.words(PlatformRole.DESCRIPTOR)
_TOKEN_ID_CHARS = 12
_SIGN_IN_SECONDS = 30 * 24 * 3600
_SIGN_IN_LABEL = "sign-in by "
_SWEEP_SECONDS = 60


async def read_user(hub: Hub, change: Edit, name: str) -> User:
    name = names.canonical(name)
    user = None if names.fault(name) else await change.read(hub.directory.users, name)
    if user is None:
        raise not_found(f"there is no person {names.quoted(name)}{names.did_you_mean(name, hub.directory.users)}")
    return user


async def token_holder(hub: Hub, change: Edit, digest: str) -> tuple[User, Token]:
    """Authenticates within an edit, so that the edit cannot commit after a revocation or a change of role."""
    token = await change.read(hub.directory.tokens, digest)
    known = hub.directory.users_by_id.get(token.user_id) if token else None
    user = await change.read(hub.directory.users, known.name) if known else None
    if token is None or expired(token) or user is None or user.deactivated:
        raise CoterieError(Code.UNAUTHENTICATED, "this token is no longer valid; run `coterie login`")
    return user, token


def require_active(user: User) -> None:
    if user.deactivated:
        raise CoterieError(
            Code.FAILED_PRECONDITION, f"{user.name} is deactivated; `coterie users reactivate {user.name}` undoes that"
        )


def _can_administer(user: User | None) -> bool:
    # An admin who has never signed in needs an invite, which takes another admin.
    return user is not None and user.signed_in and access.is_admin(user)


async def is_last_admin(hub: Hub, change: Edit, user: User) -> bool:
    """The other admin is read through the edit, so that two who step down at once cannot count on each other."""
    if not _can_administer(user):
        return False
    users = hub.directory.users
    for name in [name for name, other in users.items() if name != user.name and _can_administer(other)]:
        if _can_administer(await change.read(users, name)):
            return False
    return True


def put_role(hub: Hub, change: Edit, user: User, role: PlatformRole.ValueType, actor: str) -> None:
    change.audit(event(actor, "user.role", user.name, f"{ROLES[user.role]} -> {ROLES[role]}"))
    user.role = role
    change.put(hub.directory.users, user.name, user)


async def read_account(change: Edit, user: User) -> Account:
    return await change.read_key(f"accounts/{user.id}", Account) or Account()


def put_account(change: Edit, user: User, account: Account) -> None:
    change.put_key(f"accounts/{user.id}", account)


def new_token() -> str:
    return new_secret("cot")


def put_token(hub: Hub, change: Edit, user: User, token: str, label: str, until: int = 0) -> Token:
    """`until` is in seconds since 1970, and 0 for a token that does not expire."""
    digest = hashed(token)
    record = Token(id=digest[:_TOKEN_ID_CHARS], label=label, user_id=user.id, created_at=times.now())
    if until:
        record.expires_at.seconds = until
    change.put(hub.directory.tokens, digest, record)
    return record


def live_tokens(hub: Hub, user: User) -> dict[str, Token]:
    return {d: token for d, token in hub.directory.tokens.items() if token.user_id == user.id and not expired(token)}


def sign_in(hub: Hub, change: Edit, user: User, means: str) -> str:
    """Returns a token that expires. At the limit it takes the place of the oldest of its kind."""
    own = live_tokens(hub, user)
    earlier = [d for d, token in own.items() if token.expires_at.seconds and token.label.startswith(_SIGN_IN_LABEL)]
    if earlier and len(own) >= limits.TOKENS_PER_PERSON:
        oldest = min(earlier, key=lambda digest: own[digest].expires_at.seconds)
        change.put(hub.directory.tokens, oldest, None)
        change.audit(event(user.name, "token.revoke", own[oldest].id, "to make room for a sign-in"))
    token = new_token()
    record = put_token(hub, change, user, token, _SIGN_IN_LABEL + means, times.now(_SIGN_IN_SECONDS).seconds)
    change.audit(event(user.name, "user.sign_in", user.name, f"by {means}, with the new token {record.id}"))
    return token


async def _delete_tokens(hub: Hub, digests: Sequence[str]) -> None:
    for start in range(0, len(digests), MAX_OPERATIONS):

        async def decide(change: Edit, start: int = start) -> None:
            for digest in digests[start : start + MAX_OPERATIONS]:
                change.put(hub.directory.tokens, digest, None)

        await edit(hub, decide)


async def end_tokens(hub: Hub, user: User) -> None:
    """Reads the store, as this replica's copy may lack the newest token."""
    prefix = hub.directory.tokens.prefix
    items = await hub.store.range(prefix)
    await _delete_tokens(
        hub, [i.key.removeprefix(prefix) for i in items if Token.FromString(i.value).user_id == user.id]
    )


async def sweep_tokens(hub: Hub) -> None:
    """Deletes the tokens that have expired, which also ends their open streams."""
    while True:
        with suppress(CoterieError):
            await _delete_tokens(hub, [digest for digest, token in hub.directory.tokens.items() if expired(token)])
        await asyncio.sleep(_SWEEP_SECONDS)
