"""Codes that let someone in once: an admin's invite, and the operator's recovery code."""

from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from coterie import times
from coterie.internal.v1.registry_pb2 import Invite
from coterie.keys import hashed, new_secret
from coterie.storage.audit import event
from coterie.v1.people_pb2 import User
from coterie_registry.edits import Edit
from coterie_registry.hub import Hub
from coterie_registry.strangers import TurnedAway


@dataclass(frozen=True)
class Kind:
    name: str
    prefix: str
    folder: str
    seconds: int


INVITE = Kind("invite", "inv", "invites", 7 * 24 * 3600)
RECOVERY = Kind("recovery", "rec", "recoveries", 24 * 3600)


def put_code(change: Edit, user: User, kind: Kind) -> tuple[str, Timestamp]:
    """Replaces the person's earlier code of this kind. Returns the code, and when it expires."""
    secret = new_secret(kind.prefix)
    record = Invite(user=user.name, digest=hashed(secret), expires_at=times.now(kind.seconds))
    change.put_key(f"{kind.folder}/{user.id}", record)
    return f"{secret}_{user.id}", record.expires_at


def end_codes(change: Edit, user: User) -> None:
    for kind in (INVITE, RECOVERY):
        change.put_key(f"{kind.folder}/{user.id}", None)


async def use_code(hub: Hub, change: Edit, code: str) -> tuple[User, Kind]:
    secret, _, user_id = code.strip().rpartition("_")
    kind = RECOVERY if secret.startswith(RECOVERY.prefix) else INVITE
    known = hub.directory.users_by_id.get(user_id)
    refusal = TurnedAway(
        "this code is wrong, used or expired; ask whoever made it for a new one",
        f"a wrong, used or expired {kind.name} code",
        known.name if known else "",
    )
    record = await change.read_key(f"{kind.folder}/{user_id}", Invite) if known else None
    if not record or record.digest != hashed(secret) or record.expires_at.seconds < times.now().seconds:
        raise refusal
    user = await change.read(hub.directory.users, record.user)
    if user is None or user.deactivated or (user.signed_in and kind is INVITE):
        raise refusal
    user.signed_in = True
    change.put(hub.directory.users, user.name, user)
    end_codes(change, user)
    change.audit(event(user.name, f"{kind.name}.redeem", user.name))
    return user, kind
