"""From the names of models to adapters that can call them."""

import asyncio
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from coterie import ids
from coterie.directory import Directory
from coterie.internal.v1.registry_pb2 import StoredProvider
from coterie.keys import Keys
from coterie.v1.agents_pb2 import Agent
from coterie.v1.providers_pb2 import PROVIDER_KIND_ANTHROPIC, PROVIDER_KIND_OPENAI, Provider
from coterie_runner.providers.interface import Adapter, Fault, ModelError

HOW_TO_ADD = "`coterie provider add NAME --kind openai|anthropic --model MODEL --key-env VAR`"

# An SDK takes seconds to import, so a host loads only those that the organization uses.
_ADAPTERS = {
    PROVIDER_KIND_OPENAI: ("openai_chat", "OpenAIAdapter"),
    PROVIDER_KIND_ANTHROPIC: ("anthropic_messages", "AnthropicAdapter"),
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    adapter: Adapter
    # The same for providers that share an address and a key, and so a rate limit.
    key_id: str


@dataclass(frozen=True, slots=True)
class Choice:
    stored: StoredProvider
    model: str

    @property
    def provider(self) -> Provider:
        return self.stored.provider

    def __str__(self) -> str:
        return f"{self.provider.name}/{self.model}"


class Endpoints:
    def __init__(self, directory: Directory, keys: Keys) -> None:
        self._directory = directory
        self._keys = keys
        self._classes: dict[int, asyncio.Future[Callable[[str, str, str], Adapter]]] = {}
        self._open: dict[tuple[str, int, str, bytes], Endpoint] = {}

    def references(self, agent: Agent) -> list[str]:
        """The agent's model and then its fallbacks."""
        return [
            name for name in (agent.spec.model or self._directory.default_model, *agent.spec.fallback_models) if name
        ]

    def choose(self, reference: str) -> Choice:
        name, _, model = reference.partition("/")
        if (stored := self._directory.providers.get(name)) is None:
            raise ModelError(Fault.PERMANENT, f"there is no provider {name}")
        return Choice(stored, model or stored.provider.model)

    def none_configured(self) -> str:
        if self._directory.providers:
            return "the organization has no default model; an admin can choose one with `coterie provider default NAME`"
        return f"there is no model provider yet; an admin can add one with {HOW_TO_ADD}"

    def preload(self) -> None:
        for stored in self._directory.providers.values():
            self._adapter_class(stored.provider)

    def _adapter_class(self, provider: Provider) -> asyncio.Future[Callable[[str, str, str], Adapter]]:
        if provider.kind not in self._classes:
            module, name = _ADAPTERS[provider.kind]
            self._classes[provider.kind] = asyncio.get_running_loop().run_in_executor(
                None, lambda: getattr(importlib.import_module(f"coterie_runner.providers.{module}"), name)
            )
        return self._classes[provider.kind]

    async def open(self, choice: Choice) -> Endpoint:
        provider = choice.provider
        identity = (provider.name, provider.kind, provider.base_url, choice.stored.sealed_key)
        if identity not in self._open:
            make = await asyncio.shield(self._adapter_class(provider))
            if identity not in self._open:
                key = self._keys.unseal(choice.stored.sealed_key, provider.name)
                key_id = ids.derived(self._keys.service_token, provider.base_url, key)
                self._open[identity] = Endpoint(make(provider.name, provider.base_url, key), key_id)
        return self._open[identity]

    async def close(self) -> None:
        await asyncio.gather(*(endpoint.adapter.close() for endpoint in self._open.values()))
