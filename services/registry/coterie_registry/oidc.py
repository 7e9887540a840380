"""The operator's OpenID Connect provider: its settings, and the exchange with it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc.errors import JoseError

from coterie.errors import invalid, unavailable
from coterie.internal.v1.accounts_pb2 import SsoTicket
from coterie.v1.people_pb2 import PlatformRole
from coterie_registry.people import ROLES
from coterie_registry.strangers import TurnedAway

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10


def _require_safe(variable: str, url: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise invalid(f"COTERIE_OIDC_{variable} is not an address") from None
    local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
    if not (local or (parts.scheme == "https" and parts.hostname)):
        raise invalid(f"COTERIE_OIDC_{variable} must start with https://, unless it is on loopback")


@dataclass(frozen=True, repr=False)
class SsoSettings:
    issuer: str
    client_id: str
    client_secret: str
    scopes: str
    groups_claim: str
    roles: dict[str, PlatformRole.ValueType]
    """By group."""
    allow_unmapped: bool
    redirect_urls: list[str]

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "SsoSettings | None":
        def value(name: str) -> str:
            return environment.get(f"COTERIE_OIDC_{name}", "").strip()

        def listed(name: str) -> list[str]:
            return [item.strip() for item in value(name).split(",") if item.strip()]

        if not (value("ISSUER") or value("CLIENT_ID")):
            return None
        if not (value("ISSUER") and value("CLIENT_ID")):
            raise invalid("COTERIE_OIDC_ISSUER and COTERIE_OIDC_CLIENT_ID go together; set both")
        _require_safe("ISSUER", value("ISSUER"))
        for url in listed("REDIRECT_URLS"):
            _require_safe("REDIRECT_URLS", url)
        roles = {
            group: PlatformRole.ValueType(role)
            for role, word in sorted(ROLES.items())
            for group in listed(f"{word.upper()}_GROUPS")
        }
        allow_unmapped = value("ALLOW_UNMAPPED") == "1"
        if not (roles or allow_unmapped):
            raise invalid(
                "single sign-on would let nobody in; set COTERIE_OIDC_MEMBER_GROUPS, or COTERIE_OIDC_ALLOW_UNMAPPED=1"
            )
        return cls(
            issuer=value("ISSUER"),
            client_id=value("CLIENT_ID"),
            client_secret=value("CLIENT_SECRET"),
            scopes=" ".join(dict.fromkeys(["openid", *(value("SCOPES") or "profile email").split()])),
            groups_claim=value("GROUPS_CLAIM") or "groups",
            roles=roles,
            allow_unmapped=allow_unmapped,
            redirect_urls=listed("REDIRECT_URLS"),
        )


@dataclass(frozen=True)
class Identity:
    subject: str
    preferred_name: str
    role: PlatformRole.ValueType | None
    """The highest that their groups give."""


class _Client(AsyncOAuth2Mixin, AsyncOpenIDMixin, BaseApp[Any]):
    client_cls = AsyncOAuth2Client


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        log.warning("Single sign-on failed: %.300r", str(error))
        raise TurnedAway(
            "the provider did not confirm this sign-in; try again, or ask the operator to read the log",
            "the provider's code or ID token was not valid",
        ) from None
    except (httpx2.HTTPError, ValueError) as error:
        log.warning("The sign-on provider failed: %.300r", error)
        raise unavailable("the sign-on provider is not answering as it should; the server's log says more") from None


class Provider:
    def __init__(self, settings: SsoSettings) -> None:
        self._settings = settings
        self._client = _Client(
            FrameworkIntegration("sso"),
            client_id=settings.client_id,
            client_secret=settings.client_secret or None,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": settings.scopes, "code_challenge_method": "S256", "timeout": _TIMEOUT_SECONDS},
        )

    async def _metadata(self) -> Mapping[str, Any]:
        metadata = await self._client.load_server_metadata()
        if metadata.get("issuer") != self._settings.issuer:
            raise ValueError(f"it calls itself {metadata.get('issuer')}, which is not COTERIE_OIDC_ISSUER")
        return metadata

    async def begin(self, ticket: SsoTicket) -> str:
        """Puts the flow's secrets in the ticket, and returns the address of the provider's page."""
        with _translated():
            await self._metadata()
            made = await self._client.create_authorization_url(ticket.redirect_url)
        ticket.state, ticket.nonce, ticket.code_verifier = made["state"], made["nonce"], made["code_verifier"]
        return str(made["url"])

    async def identify(self, ticket: SsoTicket, code: str) -> Identity:
        settings = self._settings
        with _translated():
            metadata = await self._metadata()
            tokens = await self._client.fetch_access_token(
                ticket.redirect_url, code=code, code_verifier=ticket.code_verifier
            )
            signed = await self._client.parse_id_token(tokens, ticket.nonce)
            if not signed or not isinstance(signed["sub"], str) or not signed["sub"]:
                raise ValueError("it sent no ID token with a subject")
            claims = dict(signed)
            # Some providers keep the ID token small, and tell the rest only when asked.
            if not {settings.groups_claim, "preferred_username"} <= claims.keys() and "userinfo_endpoint" in metadata:
                # With the ID token's claims beside it, the library checks that both speak of one subject.
                claims = {**await self._client.userinfo(token={**tokens, "userinfo": signed}), **claims}
        claimed = claims.get(settings.groups_claim)
        groups = claimed if isinstance(claimed, list) else [claimed]
        name = claims.get("preferred_username") or str(claims.get("email") or "").partition("@")[0]
        role = max((role for group, role in settings.roles.items() if group in groups), default=None)
        return Identity(claims["sub"], str(name), role)
