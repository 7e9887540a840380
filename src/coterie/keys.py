"""The operator's key, and what is derived from it. It is kept in a file, outside the stores."""

import hashlib
import hmac
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from coterie.errors import Code, CoterieError

_NONCE_BYTES = 12
_MIN_KEY_CHARS = 32


class Keys:
    def __init__(self, secret: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return hmac.digest(secret, purpose, "sha256")

        self._cipher = AESGCM(derive(b"seal"))
        self.service_token = "cos_" + derive(b"service").hex()
        self.fingerprint = derive(b"fingerprint").hex()

    @classmethod
    def load(cls, path: Path) -> "Keys":
        secret = path.read_bytes().strip()
        if len(secret) < _MIN_KEY_CHARS:
            raise CoterieError(
                Code.FAILED_PRECONDITION, f"the key in {path} is too short; `openssl rand -hex 32` makes a good one"
            )
        return cls(secret)

    def seal(self, text: str, label: str) -> bytes:
        """Encrypts `text` so that it opens only under the same label."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, text.encode(), label.encode())

    def unseal(self, sealed: bytes, label: str) -> str:
        return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label.encode()).decode()


def new_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def hashed(secret: str) -> str:
    """How tokens and invites are stored. They are random and long, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
