"""People, their invites and their tokens."""

from coterie import ids, limits, names, paging, times
from coterie.errors import Code, CoterieError, invalid, not_found
from coterie.internal.v1.registry_pb2 import Invite
from coterie.keys import hashed, new_secret
from coterie.rpc.serving import Caller
from coterie.v1 import people_pb2 as pb
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub

_INVITE_SECONDS = 7 * 24 * 3600
_TOKEN_ID_CHARS = 12
_LABEL_CHARS = 200


def new_token() -> str:
    return new_secret("cot")


def put_token(hub: Hub, change: Edit, user: pb.User, token: str, label: str) -> str:
    """Returns the token's id."""
    digest = hashed(token)
    record = pb.Token(id=digest[:_TOKEN_ID_CHARS], label=label, user_id=user.id, created_at=times.now())
    change.put(hub.directory.tokens, digest, record)
    return record.id


class PeopleService:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._users = hub.directory.users
        self._tokens = hub.directory.tokens

    async def GetCurrentUser(self, request: pb.GetCurrentUserRequest, caller: Caller) -> pb.GetCurrentUserResponse:
        return pb.GetCurrentUserResponse(user=caller.user)

    async def ListUsers(self, request: pb.ListUsersRequest, caller: Caller) -> pb.ListUsersResponse:
        listed = ((name, self._users[name]) for name in paging.names_after(self._users, request.page_token))
        users, token = paging.page(listed, request.page_size)
        return pb.ListUsersResponse(users=users, next_page_token=token)

    async def InviteUser(self, request: pb.InviteUserRequest, caller: Caller) -> pb.InviteUserResponse:
        name = names.canonical(request.name)
        if fault := names.fault(name):
            raise invalid(fault)
        if request.role not in pb.PlatformRole.values():
            raise invalid("the role must be admin, creator or member")
        code = new_secret("inv")

        async def decide(change: Edit) -> pb.InviteUserResponse:
            user = await change.read(self._users, name) or pb.User(id=ids.fresh(), name=name)
            if user.signed_in:
                raise CoterieError(
                    Code.FAILED_PRECONDITION,
                    f"{name} has already signed in, and an invite would give their account away",
                )
            user.role = request.role or user.role or pb.PLATFORM_ROLE_MEMBER
            invite = Invite(user=name, digest=hashed(code), expires_at=times.now(_INVITE_SECONDS))
            change.put(self._users, name, user)
            change.put_key(f"invites/{user.id}", invite)
            return pb.InviteUserResponse(user=user, code=f"{code}_{user.id}", expires_at=invite.expires_at)

        return await edit(self._hub, decide)

    async def RedeemInvite(self, request: pb.RedeemInviteRequest) -> pb.RedeemInviteResponse:
        secret, _, user_id = request.code.strip().rpartition("_")
        refusal = CoterieError(
            Code.UNAUTHENTICATED, "this invite is wrong, used or expired; ask an admin for a new one"
        )
        if user_id not in self._hub.directory.users_by_id:
            raise refusal

        async def decide(change: Edit) -> pb.RedeemInviteResponse:
            invite = await change.read_key(f"invites/{user_id}", Invite)
            if not invite or invite.digest != hashed(secret) or invite.expires_at.seconds < times.now().seconds:
                raise refusal
            user = await change.read(self._users, invite.user)
            if user is None or user.signed_in:
                raise refusal
            user.signed_in = True
            token = new_token()
            change.put(self._users, user.name, user)
            change.put_key(f"invites/{user_id}", None)
            put_token(self._hub, change, user, token, "invite")
            return pb.RedeemInviteResponse(user=user, token=token)

        return await edit(self._hub, decide)

    def _own_tokens(self, caller: Caller) -> dict[str, pb.Token]:
        return {digest: token for digest, token in self._tokens.items() if token.user_id == caller.user.id}

    async def CreateToken(self, request: pb.CreateTokenRequest, caller: Caller) -> pb.CreateTokenResponse:
        if len(request.label) > _LABEL_CHARS:
            raise invalid(f"a label may have {_LABEL_CHARS} characters")
        if len(self._own_tokens(caller)) >= limits.TOKENS_PER_PERSON:
            raise CoterieError(
                Code.FAILED_PRECONDITION, f"a person may have {limits.TOKENS_PER_PERSON} tokens; revoke one first"
            )
        token = new_token()

        async def decide(change: Edit) -> pb.CreateTokenResponse:
            return pb.CreateTokenResponse(
                id=put_token(self._hub, change, caller.user, token, request.label), token=token
            )

        return await edit(self._hub, decide)

    async def ListTokens(self, request: pb.ListTokensRequest, caller: Caller) -> pb.ListTokensResponse:
        own = {token.id: token for token in self._own_tokens(caller).values()}
        tokens, after = paging.page(
            ((i, own[i]) for i in paging.names_after(own, request.page_token)), request.page_size
        )
        return pb.ListTokensResponse(tokens=tokens, next_page_token=after)

    async def RevokeToken(self, request: pb.RevokeTokenRequest, caller: Caller) -> pb.RevokeTokenResponse:
        digests = [digest for digest, token in self._own_tokens(caller).items() if token.id == request.id.strip()]
        if not digests:
            raise not_found(f"you have no token {names.quoted(request.id)}; `coterie tokens list` shows yours")

        async def decide(change: Edit) -> pb.RevokeTokenResponse:
            if await change.read(self._tokens, digests[0]):
                change.put(self._tokens, digests[0], None)
            return pb.RevokeTokenResponse()

        return await edit(self._hub, decide)
