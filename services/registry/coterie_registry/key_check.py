"""Asks a provider whether it takes a key, before the key is stored."""

import asyncio
import difflib
import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import aiohttp
import httpx2
import msgspec

from coterie import vendors
from coterie.errors import CoterieError, invalid
from coterie.v1.providers_pb2 import PROVIDER_KIND_ANTHROPIC, ProviderKind

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

TIMEOUT_SECONDS = 10.0


class _Model(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Model] | None
    has_more: bool | None = None


async def check_provider(kind: ProviderKind.ValueType, base_url: str, key: str, model: str) -> list[str]:
    """Raises if the provider cannot work as given. Returns notes on what is only doubtful."""
    address = vendors.base_url(kind, base_url)
    _check_form(address, key)
    anthropic = kind == PROVIDER_KIND_ANTHROPIC
    sdk = await asyncio.to_thread(importlib.import_module, "anthropic" if anthropic else "openai")
    async with (vendors.anthropic_client if anthropic else vendors.openai_client)(address, key) as client:
        try:
            notes = await _Check(client, sdk.APIError, anthropic, address, key, model).run()
        except CoterieError as error:
            raise invalid(vendors.presentable(error.message, key)) from None
    return [vendors.presentable(note, key) for note in notes]


def _check_form(address: str, key: str) -> None:
    if not vendors.is_sendable(key):
        raise invalid("the key has a space, a line break or a character that no key has; copy it again")
    try:
        url = urlsplit(address)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0 and httpx2.URL(address).host
    except (ValueError, httpx2.InvalidURL):
        usable = False
    if not usable:
        raise invalid("the base URL is not an HTTP address; write it like http://localhost:11434/v1")


@dataclass(frozen=True)
class _Check:
    client: "AsyncOpenAI | AsyncAnthropic"
    sdk_error: type[Exception]
    anthropic: bool
    address: str
    key: str
    model: str

    async def run(self) -> list[str]:
        try:
            response = await self._ask("/v1/models?limit=1000" if self.anthropic else "/models")
        except TimeoutError:
            raise self._silent(f"waited {TIMEOUT_SECONDS:g} s") from None
        if listing := _listing(response):
            return self._judge_model(listing)
        # A key may be barred from the list (403) and still be good for answers.
        if response.status_code != 403:
            self._judge_access(response)
        return await self._try_model()

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if body is None:
                    return await self.client.get(path, cast_to=httpx2.Response)
                return await self.client.post(path, cast_to=httpx2.Response, body=body)
        except (self.sdk_error, httpx2.RequestError, aiohttp.ClientError) as error:
            if isinstance(response := getattr(error, "response", None), httpx2.Response):
                return response
            raise self._silent(vendors.connection_trouble(error)) from None

    def _silent(self, cause: str) -> CoterieError:
        return invalid(f"nothing answers at {self.address}; start the server or correct the base URL ({cause})")

    def _judge_access(self, response: httpx2.Response) -> None:
        if response.has_redirect_location:
            raise invalid(f"{self.address} redirects to {response.headers['location']}; give the final base URL")
        # Gemini and xAI answer a bad key with 400.
        if response.status_code in (401, 403) or (response.status_code == 400 and "api key" in response.text.lower()):
            problem = "refused the key; check that it is whole and current" if self.key else "needs a key; give one"
            raise invalid(f"{self.address} {problem} ({vendors.describe(response)})")

    def _judge_model(self, listing: _Listing) -> list[str]:
        # Gemini and Ollama list longer names than they ask for.
        names = [model.id.removeprefix("models/") for model in listing.data or ()]
        wanted = self.model.removeprefix("models/")
        if not wanted or listing.has_more or wanted in names or f"{wanted}:latest" in names:
            return []
        note = f"the provider does not list the model {self.model}"
        if close := difflib.get_close_matches(wanted, names, n=1):
            return [f"{note}; did you mean {close[0]}?"]
        return [f"{note}; it lists {', '.join(names) or 'none'}"]

    async def _try_model(self) -> list[str]:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": "Hi"}],
            vendors.output_limit_field(self.address): 16,
            "stream": True,
        }
        try:
            response = await self._ask("/v1/messages" if self.anthropic else "/chat/completions", body)
        except TimeoutError:
            return [f"the server is up, but {self.model} gave no answer in {TIMEOUT_SECONDS:g} s; it may be loading"]
        self._judge_access(response)
        if response.is_success and not response.text.lstrip().startswith("<"):
            return []
        missing = response.is_success or response.status_code in (404, 405, 501)
        if missing and not (response.status_code == 404 and self.model and self.model in response.text):
            problem = f"{self.address} serves no models of this kind"
            raise invalid(f"{problem}; {self._address_fix()} ({vendors.describe(response)})")
        return [f"the server is up, but a trial of {self.model} failed ({vendors.describe(response)})"]

    def _address_fix(self) -> str:
        root = self.address
        for ending in ("/chat/completions", "/messages", "/models", "/v1", "/v1"):
            root = root.removesuffix(ending)
        # Anthropic's SDK adds /v1 and OpenAI's does not.
        likely = root if self.anthropic else f"{root}/v1"
        return "check the kind and the base URL" if likely == self.address else f"try the base URL {likely}"


def _listing(response: httpx2.Response) -> _Listing | None:
    try:
        return msgspec.json.decode(response.content, type=_Listing) if response.is_success else None
    except ValueError:
        return None
