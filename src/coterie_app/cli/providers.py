"""`provider`."""

import os
from collections.abc import Callable
from typing import Any

import click

from coterie import ids
from coterie.client import Client
from coterie.errors import invalid
from coterie.v1 import providers_pb2 as pb
from coterie_app.cli.output import json_option, note, pages, plain, show, show_table

_KINDS = {"openai": pb.PROVIDER_KIND_OPENAI, "anthropic": pb.PROVIDER_KIND_ANTHROPIC}
_NO_DEFAULT = "There is no default model now."


def _common_options(command: Callable[..., None]) -> Callable[..., None]:
    price, count = click.FloatRange(0), click.IntRange(1, 2**31 - 1)
    for option in (
        json_option,
        click.option("--no-check", is_flag=True, help="Do not ask the provider whether it takes the key."),
        click.option("--max-output-tokens", type=count),
        click.option("--context-window", type=count, help="In tokens."),
        click.option("--cache-write-price", type=price),
        click.option("--cache-read-price", type=price),
        click.option("--output-price", type=price),
        click.option("--input-price", type=price, help="US dollars for a million tokens, instead of the list price."),
        click.option("--for-model", default="", help="The model that prices and sizes are for, if not --model."),
        click.option("--key-env", metavar="VAR", help="The environment variable that holds the key."),
        click.option("--base-url", metavar="URL", help="For a server other than the vendor's own."),
    ):
        command = option(command)
    return command


def _key(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    # A key that was given by mistake is not repeated.
    named = f"the variable {variable}" if variable.isidentifier() and variable.isupper() else "that variable"
    raise invalid(f"{named} is not set; --key-env takes the name of a variable that holds the key")


def _models(for_model: str, settings: dict[str, Any]) -> dict[str, pb.ModelSettings]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {for_model: pb.ModelSettings(**given)} if given else {}


def _report(as_json: bool, verb: str, answer: pb.AddProviderResponse | pb.UpdateProviderResponse) -> None:
    for text in answer.notes:
        note(f"note: {text}")
    default = " It gives the organization's default model." if answer.provider.default else ""
    show(as_json, plain(answer.provider), f"{verb} {answer.provider.name}.{default}")


@click.group()
def provider() -> None:
    """Manage model providers."""


@provider.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(list(_KINDS), case_sensitive=False), required=True, help="The wire format.")
@click.option("--model", required=True)
@_common_options
def add(
    name: str,
    kind: str,
    model: str,
    base_url: str | None,
    key_env: str | None,
    for_model: str,
    no_check: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Add a provider, after checking that it takes the key."""
    # The vendor's usual variable is for the vendor's own address only.
    variable = key_env or (None if base_url else f"{kind.upper()}_API_KEY")
    described = pb.Provider(
        name=name, kind=_KINDS[kind], model=model, base_url=base_url or "", models=_models(for_model, settings)
    )
    request = pb.AddProviderRequest(
        provider=described, key=_key(variable) if variable else "", skip_check=no_check, request_id=ids.fresh()
    )
    _report(as_json, "Added", Client().providers.add_provider(request))


@provider.command()
@click.argument("name")
@click.option("--model")
@click.option("--no-key", is_flag=True, help="Forget the key.")
@_common_options
def update(
    name: str,
    model: str | None,
    no_key: bool,
    base_url: str | None,
    key_env: str | None,
    for_model: str,
    no_check: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Change a provider's key, address, model or prices."""
    key = _key(key_env) if key_env else "" if no_key else None
    request = pb.UpdateProviderRequest(
        name=name, model=model, base_url=base_url, key=key, models=_models(for_model, settings), skip_check=no_check
    )
    _report(as_json, "Updated", Client().providers.update_provider(request))


@provider.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the providers. Keys are never shown."""
    rows = (
        plain(p) for page in pages(Client().providers.list_providers, pb.ListProvidersRequest()) for p in page.providers
    )
    columns = ("name", "kind", "model", "base_url", "has_key", "default")
    show_table(as_json, rows, columns, "There is no provider yet; see `coterie provider add --help`.")


@provider.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a provider and its key."""
    answer = Client().providers.remove_provider(pb.RemoveProviderRequest(name=name))
    default = f"The default model is {answer.default_model}." if answer.default_model else _NO_DEFAULT
    show(as_json, plain(answer), f"Removed {name}. {default}")


@provider.command()
@click.argument("model", metavar="[PROVIDER[/MODEL]]", required=False)
@json_option
def default(model: str | None, as_json: bool) -> None:
    """Show or set the organization's default model."""
    providers = Client().providers
    if model:
        current = providers.set_default_model(pb.SetDefaultModelRequest(model=model)).default_model
    else:
        current = providers.list_providers(pb.ListProvidersRequest(page_size=1)).default_model
    show(as_json, {"default_model": current}, current or _NO_DEFAULT)
