"""What a new organization starts with, and the check that the operator's key is the one that it knows."""

import logging
from collections.abc import Callable, Mapping

from coterie import ids
from coterie.errors import Code, CoterieError
from coterie.internal.v1.registry_pb2 import Install
from coterie.keys import Keys
from coterie.storage.audit import OPERATOR
from coterie.v1 import providers_pb2
from coterie.v1.people_pb2 import PLATFORM_ROLE_ADMIN, User
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub
from coterie_registry.people import put_token
from coterie_registry.providers import ProviderService

log = logging.getLogger(__name__)

FORMAT = 1
_INSTALL = "install"
_VENDORS = (
    ("anthropic", providers_pb2.PROVIDER_KIND_ANTHROPIC, "claude-sonnet-5-6"),
    ("openai", providers_pb2.PROVIDER_KIND_OPENAI, "gpt-5.5"),
)


async def open_organization(hub: Hub, keys: Keys, admin_token: Callable[[], str]) -> bool:
    """True if the organization is new. `admin_token` gives the first token, and has saved it by then."""

    async def decide(change: Edit) -> bool:
        install = await change.read_key(_INSTALL, Install)
        if install is None:
            admin = User(id=ids.fresh(), name="admin", role=PLATFORM_ROLE_ADMIN, signed_in=True)
            change.put_key(_INSTALL, Install(format=FORMAT, key_fingerprint=keys.fingerprint))
            change.put(hub.directory.users, admin.name, admin)
            put_token(hub, change, admin, admin_token(), "first start")
        elif install.format > FORMAT:
            raise CoterieError(
                Code.FAILED_PRECONDITION, "the registry was written by a newer Coterie; upgrade to open it"
            )
        elif install.key_fingerprint != keys.fingerprint:
            raise CoterieError(
                Code.FAILED_PRECONDITION,
                "the key file is not the one that this organization was made with; restore it, or set COTERIE_KEY_FILE",
            )
        return install is None

    return await edit(hub, decide)


async def adopt_keys(providers: ProviderService, environment: Mapping[str, str]) -> None:
    """Adds a provider for each vendor's usual variable. Nothing is sent anywhere until a run needs it."""
    for name, kind, model in _VENDORS:
        variable = f"{name.upper()}_API_KEY"
        if key := environment.get(variable, "").strip():
            # Someone who set the SDK's address variable has a key for that address, not for the vendor's.
            base_url = environment.get(f"{name.upper()}_BASE_URL", "")
            provider = providers_pb2.Provider(name=name, kind=kind, model=model, base_url=base_url)
            try:
                await providers.add(
                    providers_pb2.AddProviderRequest(provider=provider, key=key, skip_check=True), OPERATOR
                )
                log.info("Added the provider %s from %s, with the model %s.", name, variable, model)
            except CoterieError as error:
                log.warning("%s was not adopted: %s", variable, error.message)
