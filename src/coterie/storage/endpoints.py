"""Server URLs, split so that their credentials stay out of logs and errors."""

from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from coterie.errors import Code, CoterieError, invalid


@dataclass(frozen=True)
class Endpoint:
    address: str
    secure: bool
    user: str = field(repr=False)
    password: str | None = field(repr=False)


def parse_endpoints(server: str, urls: list[str], *, plain: str, secure: str, port: int) -> list[Endpoint]:
    """The scheme alone turns TLS on. A URL without credentials takes the first that any other has."""
    malformed = invalid(
        f"each {server} URL must look like {plain}://HOST:{port} or {secure}://USER:PASSWORD@HOST:{port}, "
        "with the user and the password percent-encoded"
    )
    endpoints = []
    for url in urls:
        try:
            parts = urlsplit(url.strip())
            host, given_port = parts.hostname, parts.port
        except ValueError:
            # The cause may quote a piece of the password.
            raise malformed from None
        if not host or parts.scheme not in (plain, secure) or parts.path.strip("/") or parts.query or parts.fragment:
            raise malformed
        address = f"{f'[{host}]' if ':' in host else host}:{given_port or port}"
        password = parts.password and unquote(parts.password)
        endpoints.append(Endpoint(address, parts.scheme == secure, unquote(parts.username or ""), password))
    if not endpoints:
        raise malformed
    lender = next((endpoint for endpoint in endpoints if endpoint.user), endpoints[0])
    return [each if each.user else replace(each, user=lender.user, password=lender.password) for each in endpoints]


def misconfigured(message: str) -> CoterieError:
    """Not UNAUTHENTICATED or PERMISSION_DENIED, which would blame whoever happened to be calling Coterie."""
    return CoterieError(Code.FAILED_PRECONDITION, message)
