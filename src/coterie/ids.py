"""Ids. Those of sessions and runs are derived from their cause, so that a repeat makes no second one."""

import hashlib
import re
import secrets

from coterie.errors import not_found
from coterie.names import quoted

_SESSION_CHARS = 20
_SESSION = re.compile(r"[0-9a-f]{20}")
_RUN = re.compile(r"[0-9a-f]{20}-[0-9a-f]{12}")


def fresh() -> str:
    return secrets.token_hex(_SESSION_CHARS // 2)


def derived(*causes: str) -> str:
    return _digest(causes)[:_SESSION_CHARS]


def run_id(within: str, *causes: str) -> str:
    """The id of a run in the session `within`, or else in a new one. It starts with the id of its session."""
    digest = _digest(causes)
    return f"{session(within) if within else digest[:_SESSION_CHARS]}-{digest[-12:]}"


def session(text: str) -> str:
    if not _SESSION.fullmatch(text):
        raise not_found(no_session(text))
    return text


def no_session(text: str) -> str:
    return f"there is no session {quoted(text)}; `coterie sessions list` shows yours"


def session_of(run: str) -> str:
    if not _RUN.fullmatch(run):
        raise not_found(no_run(run))
    return run[:_SESSION_CHARS]


def no_run(run: str) -> str:
    return f"there is no run {quoted(run)}; `coterie runs list` shows yours"


def _digest(causes: tuple[str, ...]) -> str:
    return hashlib.sha256("\0".join(causes).encode()).hexdigest()
