"""The operator's way to let someone back in."""

from coterie.internal.v1.accounts_pb2 import Account, RecoverAccountRequest, RecoverAccountResponse
from coterie.storage.audit import OPERATOR, event
from coterie_registry import codes, people
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub


class RecoveryService:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def RecoverAccount(self, request: RecoverAccountRequest) -> RecoverAccountResponse:
        async def decide(change: Edit) -> RecoverAccountResponse:
            user = await people.read_user(self._hub, change, request.name)
            people.require_active(user)
            old = await people.read_account(change, user)
            people.put_account(change, user, Account(sso_issuer=old.sso_issuer, sso_subject=old.sso_subject))
            code, expires_at = codes.put_code(change, user, codes.RECOVERY)
            detail = "the password is cleared, and the operator holds a code that opens this account"
            change.audit(event(OPERATOR, "user.recover", user.name, detail))
            return RecoverAccountResponse(user=user.name, code=code, expires_at=expires_at)

        return await edit(self._hub, decide)
