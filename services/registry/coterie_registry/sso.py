"""Single sign-on: which account an identity at the provider opens, and with what role."""

import re
import secrets

from cryptography.exceptions import InvalidTag

from coterie import ids, limits, names, times
from coterie.errors import Code, CoterieError, invalid
from coterie.internal.v1.accounts_pb2 import SsoLink, SsoTicket
from coterie.keys import Keys, hashed
from coterie.storage.audit import event
from coterie.v1 import people_pb2 as pb
from coterie_registry import codes, people
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.oidc import Identity, Provider, SsoSettings
from coterie_registry.strangers import TurnedAway

GROUPS = "(groups)"
_TICKET_SECONDS = 600
_LOOPBACK_REDIRECT = re.compile(r"http://127\.0\.0\.1:[0-9]{1,5}/callback")
_SUFFIX_BYTES = 3


def _link_key(issuer: str, subject: str) -> str:
    return f"sso/{hashed(issuer)}/{hashed(subject)}"


def _in_no_group(name: str) -> TurnedAway:
    return TurnedAway("you are in no group that may use Coterie; ask the operator", "in no mapped group", name)


class SingleSignOn:
    def __init__(self, hub: Hub, keys: Keys, settings: SsoSettings) -> None:
        self._hub = hub
        self._keys = keys
        self._settings = settings
        self._provider = Provider(settings)
        self._label = f"sso {settings.issuer}"

    async def start(self, ticket: SsoTicket) -> pb.SsoFlow:
        if not (
            _LOOPBACK_REDIRECT.fullmatch(ticket.redirect_url) or ticket.redirect_url in self._settings.redirect_urls
        ):
            raise invalid("the redirect must be http://127.0.0.1:PORT/callback, or in COTERIE_OIDC_REDIRECT_URLS")
        if ticket.invite:
            # This edit never commits. It spares the person a trip to the provider with a bad code.
            await codes.use_code(self._hub, Edit(self._hub), ticket.invite)
        url = await self._provider.begin(ticket)
        ticket.expires_at.CopyFrom(times.now(_TICKET_SECONDS))
        sealed = self._keys.seal(ticket.SerializeToString().hex(), self._label)
        return pb.SsoFlow(url=url, state=ticket.state, ticket=sealed)

    def _open(self, request: pb.FinishSsoRequest) -> SsoTicket:
        refusal = TurnedAway("this sign-in is too old, or was not begun here; start again", "a wrong ticket or state")
        try:
            ticket = SsoTicket.FromString(bytes.fromhex(self._keys.unseal(request.ticket, self._label)))
        except (InvalidTag, ValueError):
            raise refusal from None
        if ticket.state != request.state or ticket.expires_at.seconds < times.now().seconds:
            raise refusal
        return ticket

    async def finish(self, request: pb.FinishSsoRequest) -> pb.FinishSsoResponse:
        ticket = self._open(request)
        identity = await self._provider.identify(ticket, request.code)
        admitted = identity.role is not None or self._settings.allow_unmapped

        async def decide(change: Edit) -> pb.FinishSsoResponse:
            link = await change.read_key(_link_key(self._settings.issuer, identity.subject), SsoLink)
            if link and not ticket.WhichOneof("proof"):
                user = await people.read_user(self._hub, change, link.user)
            elif not admitted:
                raise _in_no_group("")
            else:
                user = await self._claimed(change, ticket) or await self._newcomer(change, identity)
                if link is None:
                    await self._link(change, user, identity, ticket)
                elif link.user != user.name:
                    raise CoterieError(Code.ALREADY_EXISTS, f"that identity already opens the account {link.user}")
            if user.deactivated:
                raise TurnedAway("this account is deactivated; an admin can bring it back", "deactivated", user.name)
            # Someone who is turned away loses their role too, as their tokens still work.
            role = identity.role or pb.PLATFORM_ROLE_MEMBER
            if self._settings.roles and role != user.role and not await people.is_last_admin(self._hub, change, user):
                people.put_role(self._hub, change, user, role, GROUPS)
            token = people.sign_in(self._hub, change, user, "single sign-on") if admitted else ""
            return pb.FinishSsoResponse(user=user, token=token)

        answer = await edit(self._hub, decide)
        if not admitted:
            raise _in_no_group(answer.user.name)
        return answer

    async def _claimed(self, change: Edit, ticket: SsoTicket) -> pb.User | None:
        if ticket.invite:
            return (await codes.use_code(self._hub, change, ticket.invite))[0]
        if ticket.token_digest:
            return (await people.token_holder(self._hub, change, ticket.token_digest))[0]
        return None

    async def _newcomer(self, change: Edit, identity: Identity) -> pb.User:
        users = self._hub.directory.users
        wanted = re.sub(r"[^\w.@-]+", "-", names.canonical(identity.preferred_name)).strip(".@-")
        name = wanted = wanted[: limits.NAME_CHARS - 2 * _SUFFIX_BYTES - 1] or "person"
        while await change.read(users, name):
            name = f"{wanted}-{secrets.token_hex(_SUFFIX_BYTES)}"
        user = pb.User(id=ids.fresh(), name=name, role=identity.role or pb.PLATFORM_ROLE_MEMBER, signed_in=True)
        change.put(users, name, user)
        change.audit(event(name, "user.create", name, f"by single sign-on, as {people.ROLES[user.role]}"))
        return user

    async def _link(self, change: Edit, user: pb.User, identity: Identity, ticket: SsoTicket) -> None:
        account = await people.read_account(change, user)
        proof = "by a code" if ticket.invite else "by its owner" if ticket.token_digest else "as a new account"
        detail = f"linked to {self._settings.issuer} {proof}"
        if account.sso_subject:
            change.put_key(_link_key(account.sso_issuer, account.sso_subject), None)
            detail += ", in place of an earlier link"
        account.sso_issuer, account.sso_subject = self._settings.issuer, identity.subject
        people.put_account(change, user, account)
        change.put_key(_link_key(account.sso_issuer, account.sso_subject), SsoLink(user=user.name))
        change.audit(event(user.name, "sso.link", user.name, detail))
