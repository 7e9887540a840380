"""The public calls about people, signing in and tokens."""

from coterie import access, ids, limits, names, paging, times
from coterie.errors import Code, CoterieError, invalid, not_found
from coterie.internal.v1.accounts_pb2 import Account, SsoTicket
from coterie.keys import Keys, hashed
from coterie.rpc.serving import Caller
from coterie.storage.audit import AuditLog, event
from coterie.v1 import people_pb2 as pb
from coterie_registry import codes, people
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.oidc import SsoSettings
from coterie_registry.passwords import Passwords
from coterie_registry.sso import SingleSignOn
from coterie_registry.strangers import FailureLog

_LABEL_CHARS = 200
_BAD_ROLE = "the role must be admin, creator or member"


def _refuse(message: str) -> CoterieError:
    return CoterieError(Code.FAILED_PRECONDITION, message)


class PeopleService:
    def __init__(self, hub: Hub, keys: Keys, audit: AuditLog, sso: SsoSettings | None) -> None:
        self._hub = hub
        self._users = hub.directory.users
        self._tokens = hub.directory.tokens
        self._failures = FailureLog(audit)
        self._passwords = Passwords(hub)
        self._sso = SingleSignOn(hub, keys, sso) if sso else None
        self._issuer = sso.issuer if sso else None

    async def _account(self, user: pb.User) -> Account:
        return await people.read_account(Edit(self._hub), user)

    def _has_sso(self, account: Account) -> bool:
        return account.sso_issuer == self._issuer

    def _can_sign_in(self, account: Account) -> bool:
        return bool(account.password_hash) or self._has_sso(account)

    async def GetCurrentUser(self, request: pb.GetCurrentUserRequest, caller: Caller) -> pb.GetCurrentUserResponse:
        return pb.GetCurrentUserResponse(user=caller.user)

    async def GetSignInMethods(
        self, request: pb.GetSignInMethodsRequest, caller: Caller
    ) -> pb.GetSignInMethodsResponse:
        account = await self._account(caller.user)
        return pb.GetSignInMethodsResponse(password=bool(account.password_hash), sso=self._has_sso(account))

    async def ListUsers(self, request: pb.ListUsersRequest, caller: Caller) -> pb.ListUsersResponse:
        listed = ((name, self._users[name]) for name in paging.names_after(self._users, request.page_token))
        users, token = paging.page(listed, request.page_size)
        return pb.ListUsersResponse(users=users, next_page_token=token)

    async def _admin(self, change: Edit, caller: Caller) -> str:
        admin, _ = await people.token_holder(self._hub, change, hashed(caller.token))
        access.require_admin(admin, "do this")
        return admin.name

    async def _keep_an_admin(self, change: Edit, user: pb.User) -> None:
        if await people.is_last_admin(self._hub, change, user):
            raise _refuse(f"{user.name} is the last admin; first make an admin of someone else who has signed in")

    async def InviteUser(self, request: pb.InviteUserRequest, caller: Caller) -> pb.InviteUserResponse:
        name = names.canonical(request.name)
        if fault := names.fault(name):
            raise invalid(fault)
        if request.role not in pb.PlatformRole.values():
            raise invalid(_BAD_ROLE)

        async def decide(change: Edit) -> pb.InviteUserResponse:
            admin = await self._admin(change, caller)
            user = await change.read(self._users, name) or pb.User(id=ids.fresh(), name=name)
            if user.signed_in:
                raise _refuse(f"{name} has already signed in, and an invite would give their account away")
            people.require_active(user)
            user.role = request.role or user.role or pb.PLATFORM_ROLE_MEMBER
            change.put(self._users, name, user)
            code, expires_at = codes.put_code(change, user, codes.INVITE)
            detail = f"as {people.ROLES[user.role]}; {admin} holds this account until the invite is used"
            change.audit(event(admin, "user.invite", name, detail))
            return pb.InviteUserResponse(user=user, code=code, expires_at=expires_at)

        return await edit(self._hub, decide)

    async def SetUserRole(self, request: pb.SetUserRoleRequest, caller: Caller) -> pb.SetUserRoleResponse:
        if request.role not in people.ROLES:
            raise invalid(_BAD_ROLE)

        async def decide(change: Edit) -> pb.SetUserRoleResponse:
            admin = await self._admin(change, caller)
            user = await people.read_user(self._hub, change, request.name)
            if user.role != request.role:
                await self._keep_an_admin(change, user)
                people.put_role(self._hub, change, user, request.role, admin)
            return pb.SetUserRoleResponse(user=user)

        return await edit(self._hub, decide)

    async def DeactivateUser(self, request: pb.DeactivateUserRequest, caller: Caller) -> pb.DeactivateUserResponse:
        async def decide(change: Edit) -> pb.User:
            admin = await self._admin(change, caller)
            user = await people.read_user(self._hub, change, request.name)
            if not user.deactivated:
                await self._keep_an_admin(change, user)
                user.deactivated = True
                change.put(self._users, user.name, user)
                codes.end_codes(change, user)
                change.audit(event(admin, "user.deactivate", user.name, "their tokens and codes are ended"))
            return user

        user = await edit(self._hub, decide)
        # There may be more than one write can hold. None works meanwhile.
        await people.end_tokens(self._hub, user)
        return pb.DeactivateUserResponse(user=user)

    async def ReactivateUser(self, request: pb.ReactivateUserRequest, caller: Caller) -> pb.ReactivateUserResponse:
        async def decide(change: Edit) -> pb.ReactivateUserResponse:
            admin = await self._admin(change, caller)
            user = await people.read_user(self._hub, change, request.name)
            if not user.deactivated:
                return pb.ReactivateUserResponse(user=user)
            # A deactivation that was cut short may have left some.
            await people.end_tokens(self._hub, user)
            user.deactivated = False
            change.put(self._users, user.name, user)
            change.audit(event(admin, "user.reactivate", user.name))
            stranded = user.signed_in and not self._can_sign_in(await self._account(user))
            return pb.ReactivateUserResponse(user=user, needs_recovery=stranded)

        return await edit(self._hub, decide)

    async def RedeemInvite(self, request: pb.RedeemInviteRequest) -> pb.RedeemInviteResponse:
        async def decide(change: Edit) -> pb.RedeemInviteResponse:
            user, kind = await codes.use_code(self._hub, change, request.code)
            token = people.new_token()
            people.put_token(self._hub, change, user, token, kind.name)
            return pb.RedeemInviteResponse(user=user, token=token)

        with self._failures.watching():
            return await edit(self._hub, decide)

    async def SignIn(self, request: pb.SignInRequest) -> pb.SignInResponse:
        with self._failures.watching():
            return await self._passwords.sign_in(request.name, request.password)

    async def SetPassword(self, request: pb.SetPasswordRequest, caller: Caller) -> pb.SetPasswordResponse:
        account, name = await self._account(caller.user), caller.user.name
        # A password would keep someone in after the provider has shut them out.
        if self._has_sso(account) and not account.password_hash:
            raise _refuse("your account uses single sign-on, so it takes no password; run `coterie login --sso`")
        current = request.current_password if account.password_hash else None
        with self._failures.watching("password.set", name):
            await self._passwords.set(name, hashed(caller.token), request.password, current)
        return pb.SetPasswordResponse()

    def _sign_on(self) -> SingleSignOn:
        if self._sso is None:
            raise _refuse("single sign-on is not set up; the operator sets COTERIE_OIDC_ISSUER on the server")
        return self._sso

    async def StartSso(self, request: pb.StartSsoRequest) -> pb.StartSsoResponse:
        ticket = SsoTicket(redirect_url=request.redirect_url)
        if request.invite:
            ticket.invite = request.invite
        with self._failures.watching():
            return pb.StartSsoResponse(flow=await self._sign_on().start(ticket))

    async def StartSsoLink(self, request: pb.StartSsoLinkRequest, caller: Caller) -> pb.StartSsoLinkResponse:
        ticket = SsoTicket(redirect_url=request.redirect_url, token_digest=hashed(caller.token))
        return pb.StartSsoLinkResponse(flow=await self._sign_on().start(ticket))

    async def FinishSso(self, request: pb.FinishSsoRequest) -> pb.FinishSsoResponse:
        with self._failures.watching():
            return await self._sign_on().finish(request)

    async def CreateToken(self, request: pb.CreateTokenRequest, caller: Caller) -> pb.CreateTokenResponse:
        if len(request.label) > _LABEL_CHARS:
            raise invalid(f"a label may have {_LABEL_CHARS} characters")
        if len(people.live_tokens(self._hub, caller.user)) >= limits.TOKENS_PER_PERSON:
            raise _refuse(f"a person may have {limits.TOKENS_PER_PERSON} tokens; revoke one first")

        async def decide(change: Edit) -> pb.CreateTokenResponse:
            user, parent = await people.token_holder(self._hub, change, hashed(caller.token))
            wanted = request.lifetime_seconds and times.now(request.lifetime_seconds).seconds
            until = min(filter(None, (wanted, parent.expires_at.seconds)), default=0)
            token = people.new_token()
            record = people.put_token(self._hub, change, user, token, request.label, until)
            change.audit(event(user.name, "token.create", record.id, f"with the token {parent.id}"))
            return pb.CreateTokenResponse(id=record.id, token=token, expires_at=record.expires_at if until else None)

        return await edit(self._hub, decide)

    async def ListTokens(self, request: pb.ListTokensRequest, caller: Caller) -> pb.ListTokensResponse:
        own = {token.id: token for token in people.live_tokens(self._hub, caller.user).values()}
        tokens, after = paging.page(
            ((i, own[i]) for i in paging.names_after(own, request.page_token)), request.page_size
        )
        return pb.ListTokensResponse(tokens=tokens, next_page_token=after)

    async def RevokeToken(self, request: pb.RevokeTokenRequest, caller: Caller) -> pb.RevokeTokenResponse:
        own = people.live_tokens(self._hub, caller.user)
        digests = [digest for digest, token in own.items() if token.id == request.id.strip()]
        if not digests:
            raise not_found(f"you have no token {names.quoted(request.id)}; `coterie tokens list` shows yours")
        await self._revoke(caller.user, digests[0])
        return pb.RevokeTokenResponse()

    async def SignOut(self, request: pb.SignOutRequest, caller: Caller) -> pb.SignOutResponse:
        await self._revoke(caller.user, hashed(caller.token))
        return pb.SignOutResponse()

    async def _revoke(self, user: pb.User, digest: str) -> None:
        async def has_spare(change: Edit, token: pb.Token) -> bool:
            """One that will expire cannot stand in for one that would not."""
            for other_digest, other in people.live_tokens(self._hub, user).items():
                lasts = token.expires_at.seconds or not other.expires_at.seconds
                if other_digest != digest and lasts and await change.read(self._tokens, other_digest):
                    return True
            return False

        async def decide(change: Edit) -> None:
            if token := await change.read(self._tokens, digest):
                if not (self._can_sign_in(await people.read_account(change, user)) or await has_spare(change, token)):
                    raise _refuse("this token is your last way in; run `coterie password` or make another token first")
                change.put(self._tokens, digest, None)
                change.audit(event(user.name, "token.revoke", token.id))

        await edit(self._hub, decide)
