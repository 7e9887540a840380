"""Model providers and the organization's default model. A key goes in, and never comes out."""

import math
from urllib.parse import urlsplit

from coterie import names, paging
from coterie.directory import ONLY
from coterie.errors import Code, CoterieError, invalid, not_found
from coterie.internal.v1.registry_pb2 import OrgSettings, StoredProvider
from coterie.keys import Keys
from coterie.rpc.serving import Caller
from coterie.storage.audit import event
from coterie.v1 import providers_pb2 as pb
from coterie.vendors import base_url
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.key_check import check_provider

_PROVIDER_BYTES = 64 * 1024
_KEY_CHARS = 8192


def _clean_key(key: str) -> str:
    key = key.strip()
    if len(key) > _KEY_CHARS or not (key.isascii() and key.isprintable()):
        raise invalid("the key is too long, or has a line break or another character that no key has")
    return key


def _clean_url(url: str, kind: pb.ProviderKind.ValueType) -> str:
    """The base of the API. People also paste the address of the endpoint itself."""
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    if url and not usable:
        raise invalid("the base URL must look like http://127.0.0.1:11434/v1")
    if url and (parts.username or parts.password or parts.query or parts.fragment):
        raise invalid("the base URL is shown to others, so it cannot hold a password or a query; use --key-env")
    if kind == pb.PROVIDER_KIND_ANTHROPIC:
        return url.removesuffix("/messages").removesuffix("/v1")
    return url.removesuffix("/chat/completions")


def _clean(provider: pb.Provider, key: str) -> None:
    """Checks a provider and puts it in its stored form."""
    provider.name, provider.model = names.canonical(provider.name), provider.model.strip()
    provider.has_key, provider.default = bool(key), False
    if fault := names.fault(provider.name):
        raise invalid(fault)
    if provider.kind not in names.words(pb.ProviderKind.DESCRIPTOR):
        raise invalid("the kind must be openai or anthropic")
    if not provider.model or not provider.model.isprintable():
        raise invalid("a provider needs a model; give --model")
    provider.base_url = _clean_url(provider.base_url, provider.kind)
    if not key and not provider.base_url:
        raise invalid("the vendor's own API needs a key; give --key-env VAR, or --base-url for a local server")
    if "" in provider.models:
        provider.models[provider.model].MergeFrom(provider.models[""])
        del provider.models[""]
    for settings in provider.models.values():
        for field, value in settings.ListFields():
            if not math.isfinite(value) or value < 0 or (value == 0 and not field.name.endswith("price")):
                raise invalid(f"{field.name} cannot be {value}")
        priced = any(field.name.endswith("price") for field, _ in settings.ListFields())
        if priced and not (settings.HasField("input_price") and settings.HasField("output_price")):
            raise invalid("give both an input price and an output price")
    if provider.ByteSize() > _PROVIDER_BYTES:
        raise invalid("the provider's settings are larger than 64 KB")


def _destination(provider: pb.Provider) -> str:
    """Whoever is at this address sees the prompts, so the audit log names it."""
    return f"prompts go to {base_url(provider.kind, provider.base_url)}"


class ProviderService:
    def __init__(self, hub: Hub, keys: Keys) -> None:
        self._hub = hub
        self._keys = keys
        self._providers = hub.directory.providers
        self._settings = hub.directory.settings

    def _shown(self, stored: StoredProvider) -> pb.Provider:
        provider = pb.Provider()
        provider.CopyFrom(stored.provider)
        provider.default = self._hub.directory.default_model.partition("/")[0] == provider.name
        return provider

    async def _existing(self, change: Edit, name: str) -> StoredProvider:
        name = names.canonical(name)
        stored = await change.read(self._providers, name) if name in self._providers else None
        if stored is None:
            hint = names.did_you_mean(name, self._providers) or "; `coterie provider list` shows them"
            raise not_found(f"there is no provider {names.quoted(name)}{hint}")
        return stored

    async def _default(self, change: Edit) -> str:
        return (await change.read(self._settings, ONLY) or OrgSettings()).default_model

    def _set_default(self, change: Edit, model: str) -> str:
        change.put(self._settings, ONLY, OrgSettings(default_model=model))
        return model

    async def add(self, request: pb.AddProviderRequest, actor: str) -> pb.AddProviderResponse:
        provider, key = request.provider, _clean_key(request.key)
        _clean(provider, key)
        notes: list[str] = []

        async def decide(change: Edit) -> StoredProvider:
            if known := await change.read(self._providers, provider.name):
                if request.request_id and known.request_id == request.request_id:
                    return known
                raise CoterieError(
                    Code.ALREADY_EXISTS, f"the provider {provider.name} exists; `coterie provider update` changes it"
                )
            if not request.skip_check:
                notes[:] = await check_provider(provider.kind, provider.base_url, key, provider.model)
            sealed = self._keys.seal(key, provider.name)
            stored = StoredProvider(provider=provider, sealed_key=sealed, request_id=request.request_id[:256])
            change.put(self._providers, provider.name, stored)
            change.audit(event(actor, "provider.add", provider.name, _destination(provider)))
            if not await self._default(change):
                self._set_default(change, f"{provider.name}/{provider.model}")
            return stored

        return pb.AddProviderResponse(provider=self._shown(await edit(self._hub, decide)), notes=notes)

    async def AddProvider(self, request: pb.AddProviderRequest, caller: Caller) -> pb.AddProviderResponse:
        return await self.add(request, caller.user.name)

    async def UpdateProvider(self, request: pb.UpdateProviderRequest, caller: Caller) -> pb.UpdateProviderResponse:
        notes: list[str] = []

        async def decide(change: Edit) -> StoredProvider:
            stored = await self._existing(change, request.name)
            provider = stored.provider
            old_model, old_url = provider.model, provider.base_url
            old_key = self._keys.unseal(stored.sealed_key, provider.name)
            key = _clean_key(request.key) if request.HasField("key") else old_key
            provider.model = request.model if request.HasField("model") else old_model
            provider.base_url = request.base_url if request.HasField("base_url") else old_url
            for model, settings in request.models.items():
                provider.models[model].MergeFrom(settings)
            _clean(provider, key)
            if provider.base_url != old_url and old_key and not request.HasField("key"):
                raise invalid("a stored key is never sent to a new address; give it again with --key-env")
            if not request.skip_check and (provider.model, provider.base_url, key) != (old_model, old_url, old_key):
                notes[:] = await check_provider(provider.kind, provider.base_url, key, provider.model)
            stored.sealed_key = self._keys.seal(key, provider.name)
            change.put(self._providers, provider.name, stored)
            change.audit(event(caller.user.name, "provider.update", provider.name, _destination(provider)))
            if await self._default(change) == f"{provider.name}/{old_model}":
                self._set_default(change, f"{provider.name}/{provider.model}")
            return stored

        return pb.UpdateProviderResponse(provider=self._shown(await edit(self._hub, decide)), notes=notes)

    async def RemoveProvider(self, request: pb.RemoveProviderRequest, caller: Caller) -> pb.RemoveProviderResponse:

        async def decide(change: Edit) -> str:
            name = (await self._existing(change, request.name)).provider.name
            change.put(self._providers, name, None)
            change.audit(event(caller.user.name, "provider.remove", name))
            default = await self._default(change)
            if default.partition("/")[0] != name:
                return default
            # Which of several gets everyone's prompts is an admin's choice.
            others = [stored.provider for other, stored in self._providers.items() if other != name]
            return self._set_default(change, f"{others[0].name}/{others[0].model}" if len(others) == 1 else "")

        return pb.RemoveProviderResponse(default_model=await edit(self._hub, decide))

    async def ListProviders(self, request: pb.ListProvidersRequest, caller: Caller) -> pb.ListProvidersResponse:
        after = paging.names_after(self._providers, request.page_token)
        providers, token = paging.page(((n, self._shown(self._providers[n])) for n in after), request.page_size)
        default = self._hub.directory.default_model
        return pb.ListProvidersResponse(providers=providers, next_page_token=token, default_model=default)

    async def SetDefaultModel(self, request: pb.SetDefaultModelRequest, caller: Caller) -> pb.SetDefaultModelResponse:
        name, _, model = request.model.partition("/")
        if len(model) > _KEY_CHARS or not model.isprintable():
            raise invalid(f"{names.quoted(model)} cannot be the name of a model")

        async def decide(change: Edit) -> str:
            provider = (await self._existing(change, name)).provider
            default = f"{provider.name}/{model.strip() or provider.model}"
            change.audit(event(caller.user.name, "provider.default", default, _destination(provider)))
            return self._set_default(change, default)

        return pb.SetDefaultModelResponse(default_model=await edit(self._hub, decide))
