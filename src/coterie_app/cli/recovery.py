"""`recover`."""

from pathlib import Path

import click

from coterie.errors import Code, CoterieError, invalid
from coterie.internal.v1.accounts_pb2 import RecoverAccountRequest, RecoverAccountResponse
from coterie_app.cli.output import json_option, plain, show
from coterie_app.cli.servers import default_data, read_settings
from coterie_app.settings import ADDRESS_FILE, Settings

_TIMEOUT_SECONDS = 20


def _ask(settings: Settings, address: str, name: str) -> RecoverAccountResponse:
    import asyncio

    from coterie.internal.v1.accounts_pb2_grpc import RecoveryServiceStub
    from coterie.keys import Keys
    from coterie.rpc.calling import bearer, dial, translated

    settings.require_safe(address, settings.tls)
    credentials = bearer(Keys.load(Path(settings.key_file)).service_token)

    async def call() -> RecoverAccountResponse:
        async with dial(address, settings.tls) as channel:
            with translated():
                return await RecoveryServiceStub(channel).RecoverAccount(
                    RecoverAccountRequest(name=name), metadata=credentials, timeout=_TIMEOUT_SECONDS
                )

    try:
        return asyncio.run(call())
    except CoterieError as error:
        hints = {
            Code.PERMISSION_DENIED: f"{settings.key_file} is not the key of the registry at {address}",
            Code.UNAVAILABLE: f"the registry at {address} is not answering; start it, or check COTERIE_TLS_CERT",
        }
        raise CoterieError(error.code, hints.get(error.code, error.message)) from None


@click.command()
@click.argument("name")
@click.option("--data", envvar="COTERIE_DATA", type=click.Path(path_type=Path), help="The folder of `coterie up`.")
@click.option("--key-file", envvar="COTERIE_KEY_FILE", help="The operator's key.  [default: DATA/secret.key]")
@click.option("--registry", envvar="COTERIE_REGISTRY", metavar="HOST:PORT", help="For a cluster.")
@json_option
def recover(name: str, data: Path | None, key_file: str | None, registry: str | None, as_json: bool) -> None:
    """As the operator, clear NAME's password and make a code with which they can sign in once, within a day."""
    # The folder of a key file is most often the data folder.
    data = (data or (Path(key_file).parent if key_file else default_data())).expanduser()
    if not (registry or (data / ADDRESS_FILE).exists()):
        raise invalid(f"no `coterie up` has run in {data}; give --data, or --key-file and --registry for a cluster")
    settings = read_settings(key_file or str(data / "secret.key"), admin_token_file="")
    answer = _ask(settings, registry or (data / ADDRESS_FILE).read_text(), name)
    show(as_json, plain(answer), f"Give this to {answer.user}:\n  coterie login --invite {answer.code}")
