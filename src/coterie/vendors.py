"""How to reach a model provider. The SDKs take a second to import, so each is imported where it is used."""

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from coterie.v1.providers_pb2 import PROVIDER_KIND_ANTHROPIC, PROVIDER_KIND_OPENAI, ProviderKind

if TYPE_CHECKING:
    import httpx2
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

CONNECT_SECONDS = 10
READ_SECONDS = 600
MESSAGE_CHARS = 400

_ADDRESSES = {PROVIDER_KIND_OPENAI: "https://api.openai.com/v1", PROVIDER_KIND_ANTHROPIC: "https://api.anthropic.com"}
# The SDKs insist on a key, and look in the environment when they get none.
_NO_KEY = "none"


def base_url(kind: ProviderKind.ValueType, given: str) -> str:
    """The address to call. Empty means the vendor's own."""
    return given.rstrip("/") or _ADDRESSES[kind]


def output_limit_field(address: str) -> str:
    """OpenAI's reasoning models refuse `max_tokens`, and many other servers know nothing else."""
    host = f".{urlsplit(address).hostname}"
    return "max_completion_tokens" if host.endswith((".api.openai.com", ".openai.azure.com")) else "max_tokens"


def is_sendable(key: str) -> bool:
    return all("!" <= char <= "~" for char in key)


def openai_client(address: str, key: str) -> "AsyncOpenAI":
    import openai

    address = base_url(PROVIDER_KIND_OPENAI, address)
    http = openai.DefaultAioHttpClient(**_transport(address))
    client = openai.AsyncOpenAI(
        api_key=key or _NO_KEY, base_url=address, max_retries=0, timeout=http.timeout, http_client=http
    )
    # No argument stops the SDK from reading these from the environment, where they were meant for another program.
    client.admin_api_key = client.organization = client.project = None
    client._custom_headers = {}
    return client


def anthropic_client(address: str, key: str) -> "AsyncAnthropic":
    import anthropic

    address = base_url(PROVIDER_KIND_ANTHROPIC, address)
    http = anthropic.DefaultAioHttpClient(**_transport(address))
    client = anthropic.AsyncAnthropic(
        api_key=key or _NO_KEY,
        base_url=address,
        max_retries=0,
        timeout=http.timeout,
        http_client=http,
        open_telemetry=False,
    )
    client._custom_headers = {}  # Read from ANTHROPIC_CUSTOM_HEADERS.
    return client


def _transport(address: str) -> dict[str, Any]:
    import httpx2

    url = urlsplit(address)
    return {
        # `pool` bounds the name lookup too.
        "timeout": httpx2.Timeout(READ_SECONDS, connect=CONNECT_SECONDS, pool=CONNECT_SECONDS),
        # To aiohttp 0 means no limit. None would mean its default of 100.
        "limits": httpx2.Limits(max_connections=0, keepalive_expiry=30),
        "follow_redirects": False,
        # HTTP_PROXY is for the way out. A proxy cannot reach a server on this machine.
        "trust_env": url.scheme == "https" or url.hostname not in ("localhost", "127.0.0.1", "::1"),
    }


def complaint(body: str) -> str:
    """The part of an error's body that is meant for people."""
    if body.lstrip().startswith("<"):
        title = re.search(r"<title>([^<]+)", body, re.IGNORECASE)
        return f"a web page ({title[1].strip()})" if title else "a web page"
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return body
    if isinstance(found, list) and found:  # Gemini
        found = found[0]
    cause = ""
    while isinstance(found, dict):
        if isinstance(metadata := found.get("metadata"), dict):  # OpenRouter quotes the provider behind it.
            cause = f" {metadata.get('raw', '')}"
        found = found.get("error") or found.get("message") or found.get("detail")
    return found + cause if isinstance(found, str) else body


def describe(response: "httpx2.Response") -> str:
    return f"HTTP {response.status_code}: {complaint(response.text).strip() or response.reason_phrase}"


def connection_trouble(error: BaseException) -> str:
    """Why a connection failed. The SDKs themselves say only that it did."""
    cause = error.__cause__ or error
    return str(cause) or type(cause).__name__


def presentable(message: str, key: str) -> str:
    """One short line without the key, which some servers quote back."""
    if len(key) >= 8:
        message = message.replace(key, "[key]")
    elif key:  # A stand-in such as "x" is also a part of ordinary words.
        message = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", message)
    words = "".join(char if char.isprintable() else " " for char in message[: 10 * MESSAGE_CHARS]).split()
    line = " ".join(words)
    return line if len(line) <= MESSAGE_CHARS else line[: MESSAGE_CHARS - 3] + "..."
