"""`users`, `login`, `whoami` and `tokens`."""

import click

from coterie.client import Client
from coterie.client.login import Login, save_login
from coterie.names import words
from coterie.v1 import people_pb2 as pb
from coterie_app.cli.output import json_option, note, pages, plain, show, show_table

_ROLES = {word: role for role, word in words(pb.PlatformRole.DESCRIPTOR).items()}


@click.group()
def users() -> None:
    """List and invite people."""


@users.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List the people."""
    rows = (plain(user) for page in pages(Client().people.list_users, pb.ListUsersRequest()) for user in page.users)
    show_table(as_json, rows, ("name", "role", "signed_in"), "")


@users.command()
@click.argument("name")
@click.option(
    "--role", type=click.Choice(list(_ROLES), case_sensitive=False), help="[default for a new person: member]"
)
@json_option
def invite(name: str, role: str | None, as_json: bool) -> None:
    """Make a code with which NAME can sign in once, within a week."""
    client = Client()
    request = pb.InviteUserRequest(name=name, role=pb.PlatformRole.ValueType(_ROLES.get(role or "", 0)))
    answer = client.people.invite_user(request)
    text = f"Give this to {answer.user.name}:\n  coterie login --url {client.login.url} --invite {answer.code}"
    show(as_json, plain(answer) | {"user": answer.user.name}, text)


@click.command()
@click.option("--invite", "code", metavar="CODE", help="Without it, a token is asked for.")
@click.option("--url", help="The server, if not COTERIE_URL or the saved one.")
@json_option
def login(code: str | None, url: str | None, as_json: bool) -> None:
    """Sign in, and save the login."""
    if code:
        client = Client(url, "")
        answer = client.people.redeem_invite(pb.RedeemInviteRequest(code=code))
        user, token = answer.user, answer.token
    else:
        client = Client(url, click.prompt("Token", hide_input=True, err=True))
        user, token = client.people.get_current_user(pb.GetCurrentUserRequest()).user, client.login.token
    text = f"Signed in as {user.name}."
    try:
        save_login(Login(client.login.url, token))
    except OSError as error:
        # The invite is used up, so the token must not be lost.
        note(f"The login could not be saved: {error}")
        text += f" Set COTERIE_TOKEN={token}"
    show(as_json, {"user": user.name, "token": token, "url": client.login.url}, text)


@click.command()
@json_option
def whoami(as_json: bool) -> None:
    """Show who you are signed in as."""
    client = Client()
    user = plain(client.people.get_current_user(pb.GetCurrentUserRequest()).user)
    show(as_json, user, f"{user['name']} ({user['role']}) at {client.login.url}")


@click.group()
def tokens() -> None:
    """Manage your own tokens."""


@tokens.command()
@click.argument("label", default="")
@json_option
def create(label: str, as_json: bool) -> None:
    """Make a token that acts as you. It is shown once."""
    answer = Client().people.create_token(pb.CreateTokenRequest(label=label))
    show(as_json, plain(answer), answer.token)


@tokens.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List your tokens."""
    rows = (plain(t) for page in pages(Client().people.list_tokens, pb.ListTokensRequest()) for t in page.tokens)
    show_table(as_json, rows, ("id", "label", "created_at"), "")


@tokens.command()
@click.argument("token_id", metavar="ID")
@json_option
def revoke(token_id: str, as_json: bool) -> None:
    """End one of your tokens at once."""
    Client().people.revoke_token(pb.RevokeTokenRequest(id=token_id))
    show(as_json, {"id": token_id}, "Revoked.")
