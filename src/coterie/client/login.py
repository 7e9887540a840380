"""Where a client connects, and as whom."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from coterie.errors import invalid

DEFAULT_URL = "http://127.0.0.1:8420"


@dataclass(frozen=True)
class Login:
    url: str
    token: str = ""

    def __repr__(self) -> str:
        return f"Login({self.url!r})"

    def headers(self, content_type: str) -> dict[str, str]:
        credentials = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return {"Content-Type": content_type, "Connect-Protocol-Version": "1", **credentials}


def login_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "coterie" / "login.json"


def saved_login() -> Login | None:
    try:
        return Login(**json.loads(login_file().read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise invalid(f"{login_file()} is damaged; delete it and run `coterie login`") from None


def save_login(login: Login) -> None:
    from coterie.private_files import write_private

    write_private(login_file(), json.dumps(asdict(login)))


def _origin(url: str) -> str:
    return url.replace("://localhost", "://127.0.0.1")


def resolve(url: str | None = None, token: str | None = None) -> Login:
    """Arguments come first, then COTERIE_URL and COTERIE_TOKEN, then the saved login."""
    url = (url or os.environ.get("COTERIE_URL", "")).strip().rstrip("/")
    token = (os.environ.get("COTERIE_TOKEN") or None) if token is None else token
    saved = saved_login() if not url or token is None else None
    url = url or (saved.url if saved else DEFAULT_URL)
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise invalid(f"{url!r} is not an address of Coterie; write it like {DEFAULT_URL}")
    if token is None:
        # A saved token goes only to the server that it was saved for.
        token = saved.token if saved and _origin(saved.url) == _origin(url) else ""
    if not (token.strip().isascii() and token.strip().isprintable()):
        raise invalid("the token has a character that no token has; copy it again")
    return Login(url, token.strip())
