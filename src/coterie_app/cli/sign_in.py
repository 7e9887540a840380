"""`login`, `logout` and `password`."""

import sys

import click

from coterie.client import Client
from coterie.client.login import Login, login_file, save_login, saved_login
from coterie.errors import Code, CoterieError, invalid
from coterie.v1 import people_pb2 as pb
from coterie_app.cli.output import json_option, note, read_text, show


def _secret(label: str, from_stdin: bool, *, twice: bool = False) -> str:
    if not from_stdin:
        return str(click.prompt(label, hide_input=True, confirmation_prompt=twice, err=True))
    if line := read_text(sys.stdin.buffer.readline(), "standard input").rstrip("\r\n"):
        return line
    raise invalid(f"standard input has no line with the {label.lower()}")


@click.command()
@click.option("--invite", "code", metavar="CODE", help="An invite, or a recovery code.")
@click.option("--user", "name", metavar="NAME", help="Sign in with a password.")
@click.option("--stdin", "from_stdin", is_flag=True, help="Read the password or token from standard input.")
@click.option("--sso", is_flag=True, help="Sign in at your organization's provider, in a browser.")
@click.option("--link", is_flag=True, help="With --sso: link the account that you are signed in to.")
@click.option("--port", type=click.IntRange(1, 65535), help="With --sso: where the browser comes back to.")
@click.option("--url", help="The server, if not COTERIE_URL or the saved one.")
@json_option
def login(
    code: str | None,
    name: str | None,
    from_stdin: bool,
    sso: bool,
    link: bool,
    port: int | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Sign in, and save the login. With no other way given, a token is asked for."""
    if (link or port) and not sso:
        raise click.UsageError("--link and --port go with --sso")
    if (name and (code or sso)) or (link and code):
        raise click.UsageError("give one way to sign in")
    client = Client(url, None if link else "")
    answer: pb.FinishSsoResponse | pb.RedeemInviteResponse | pb.SignInResponse
    if sso:
        from coterie_app.cli.sso import sign_on

        answer = sign_on(client, port or 0, code or "", link)
    elif code:
        answer = client.people.redeem_invite(pb.RedeemInviteRequest(code=code))
    elif name:
        answer = client.people.sign_in(pb.SignInRequest(name=name, password=_secret("Password", from_stdin)))
    else:
        client = Client(url, _secret("Token", from_stdin))
        user = client.people.get_current_user(pb.GetCurrentUserRequest()).user
        answer = pb.SignInResponse(user=user, token=client.login.token)
    text = f"Signed in as {answer.user.name}."
    try:
        save_login(Login(client.login.url, answer.token))
    except OSError as error:
        # An invite is used up by now, so the token must not be lost.
        note(f"The login could not be saved: {error}")
        text += f" Set COTERIE_TOKEN={answer.token}"
    show(as_json, {"user": answer.user.name, "token": answer.token, "url": client.login.url}, text)


@click.command()
@json_option
def logout(as_json: bool) -> None:
    """Revoke the saved token, and forget it."""
    saved = saved_login()
    if saved is None or not saved.token:
        raise invalid(f"no login is saved in {login_file()}; `coterie tokens revoke` ends any other token")
    try:
        Client(saved.url, saved.token).people.sign_out(pb.SignOutRequest())
    except CoterieError as error:
        if error.code is not Code.UNAUTHENTICATED:
            raise
    # The address stays, so that the next password goes to the same server.
    save_login(Login(saved.url))
    show(as_json, {"url": saved.url}, "Signed out.")


@click.command()
@click.option("--stdin", "from_stdin", is_flag=True, help="Read lines: the current password if any, then the new one.")
@json_option
def password(from_stdin: bool, as_json: bool) -> None:
    """Set or change your password, of 12 to 256 characters."""
    people = Client().people
    has_one = people.get_sign_in_methods(pb.GetSignInMethodsRequest()).password
    current = _secret("Current password", from_stdin) if has_one else ""
    new = _secret("New password", from_stdin, twice=True)
    people.set_password(pb.SetPasswordRequest(password=new, current_password=current))
    show(as_json, {}, "Your password is set.")
