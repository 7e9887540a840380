"""`users`, `whoami` and `tokens`."""

import click

from coterie.client import Client
from coterie.names import words
from coterie.v1 import people_pb2 as pb
from coterie_app.cli.output import json_option, note, pages, plain, show, show_table

_ROLES = {word: role for role, word in words(pb.PlatformRole.DESCRIPTOR).items()}


@click.group()
def users() -> None:
    """List, invite and manage people."""


@users.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List the people."""
    rows = (plain(user) for page in pages(Client().people.list_users, pb.ListUsersRequest()) for user in page.users)
    show_table(as_json, rows, ("name", "role", "signed_in", "deactivated"), "")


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


@users.command("role")
@click.argument("name")
@click.argument("role", type=click.Choice(list(_ROLES), case_sensitive=False))
@json_option
def set_role(name: str, role: str, as_json: bool) -> None:
    """Change NAME's platform role."""
    request = pb.SetUserRoleRequest(name=name, role=pb.PlatformRole.ValueType(_ROLES[role]))
    user = Client().people.set_user_role(request).user
    show(as_json, plain(user), f"The role of {user.name} is {role}.")


@users.command()
@click.argument("name")
@json_option
def deactivate(name: str, as_json: bool) -> None:
    """Keep NAME out, and end their tokens for good. Their files and chats stay."""
    user = Client().people.deactivate_user(pb.DeactivateUserRequest(name=name)).user
    show(as_json, plain(user), f"Deactivated {user.name}.")


@users.command()
@click.argument("name")
@json_option
def reactivate(name: str, as_json: bool) -> None:
    """Let NAME sign in again."""
    answer = Client().people.reactivate_user(pb.ReactivateUserRequest(name=name))
    user = answer.user
    show(as_json, plain(user) | {"needs_recovery": answer.needs_recovery}, f"Reactivated {user.name}.")
    if answer.needs_recovery:
        note(f"They have no password or single sign-on. The operator can run `coterie recover {user.name}`.")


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
@click.option("--days", type=click.IntRange(1, 3650), help="[default: as long as the token that you use now]")
@json_option
def create(label: str, days: int | None, as_json: bool) -> None:
    """Make a token that acts as you. It is shown once."""
    answer = Client().people.create_token(pb.CreateTokenRequest(label=label, lifetime_seconds=(days or 0) * 24 * 3600))
    show(as_json, plain(answer), answer.token)
    if answer.HasField("expires_at") and not as_json:
        note(f"It expires at {answer.expires_at.ToJsonString()}.")


@tokens.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List your tokens."""
    rows = (plain(t) for page in pages(Client().people.list_tokens, pb.ListTokensRequest()) for t in page.tokens)
    show_table(as_json, rows, ("id", "label", "created_at", "expires_at"), "")


@tokens.command()
@click.argument("token_id", metavar="ID")
@json_option
def revoke(token_id: str, as_json: bool) -> None:
    """End one of your tokens at once."""
    Client().people.revoke_token(pb.RevokeTokenRequest(id=token_id))
    show(as_json, {"id": token_id}, "Revoked.")
