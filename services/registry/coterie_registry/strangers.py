"""Failed sign-ins, and their place in the audit log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from coterie.errors import Code, CoterieError
from coterie.storage.audit import AuditLog, event

STRANGER = "(stranger)"
_QUIET_SECONDS = 60


class TurnedAway(CoterieError):
    """Only the audit log gets `reason` and `user`. Neither may hold what the caller typed."""

    def __init__(self, message: str, reason: str, user: str = "") -> None:
        super().__init__(Code.UNAUTHENTICATED, message)
        self.reason = reason
        self.user = user


class FailureLog:
    """Anyone can fail to sign in, so each pair of account and reason is noted once a minute."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit = audit
        self._noted: set[tuple[str, str, str]] = set()
        self._since = time.monotonic()

    @contextmanager
    def watching(self, action: str = "user.sign_in", actor: str = STRANGER) -> Iterator[None]:
        try:
            yield
        except TurnedAway as failure:
            if time.monotonic() - self._since >= _QUIET_SECONDS:
                self._noted, self._since = set(), time.monotonic()
            if (key := (action, failure.user, failure.reason)) not in self._noted:
                self._noted.add(key)
                self._audit.note(event(actor, *key, refused=True))
            raise
