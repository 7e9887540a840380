import subprocess

import httpx2
import pytest

from coterie.client import Code, CoterieError
from coterie.v1 import people_pb2 as pb
from coterie_registry.oidc import SsoSettings
from coterie_registry.passwords import FREE_TRIES
from scripts.cluster import COTERIE
from tests.support.accounts import PASSWORD, at_once, audit, outcome, sign_in, stranger, with_password, works
from tests.support.install import Person, Up, eventually, unique
from tests.support.sign_on import SECRET, OidcProvider

BACK = "http://127.0.0.1:1/callback"
CONSOLE = "https://127.0.0.1/console/callback"
ADMIN, CREATOR, MEMBER = pb.PLATFORM_ROLE_ADMIN, pb.PLATFORM_ROLE_CREATOR, pb.PLATFORM_ROLE_MEMBER


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with OidcProvider(tmp_path_factory.mktemp("oidc")) as process:
        yield process


@pytest.fixture(scope="module")
def up(tmp_path_factory, provider):
    settings = {
        "ISSUER": provider.issuer,
        "CLIENT_ID": "coterie",
        "CLIENT_SECRET": SECRET,
        "ADMIN_GROUPS": "ops",
        "CREATOR_GROUPS": "builders, research",
        "MEMBER_GROUPS": "staff",
        "REDIRECT_URLS": CONSOLE,
    }
    environment = {f"COTERIE_OIDC_{name}": value for name, value in settings.items()}
    with Up(tmp_path_factory.mktemp("sso"), "--hosts", "1", env=environment) as process:
        yield process
    assert "Traceback" not in process.log.read_text() and SECRET not in process.log.read_text()


@pytest.fixture
def install(up):
    return up.install(None)


@pytest.fixture
def start(install):
    return lambda **request: stranger(install).start_sso(pb.StartSsoRequest(redirect_url=BACK, **request)).flow


@pytest.fixture
def sign_on(install, provider, start):
    def sign_on(sub, groups=("staff",), flow=None, **claims):
        flow = flow or start()
        back = provider.visit(flow.url, sub=sub, groups=groups, **{"preferred_username": sub} | claims).params
        request = pb.FinishSsoRequest(ticket=flow.ticket, state=back["state"], code=back["code"])
        return outcome(stranger(install).finish_sso, request)

    return sign_on


def link(person):
    return person.people.start_sso_link(pb.StartSsoLinkRequest(redirect_url=BACK)).flow


def test_the_command_links_its_account_through_a_browser(install, provider, sign_on):
    person = install.person()
    command = [*COTERIE, "login", "--sso", "--link"]
    with subprocess.Popen(
        command, env=person.environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as login:
        try:
            url = next(line.strip() for line in login.stderr if provider.issuer in line)
            back = provider.visit(url, sub="owner", groups=["staff"])
            assert httpx2.get(back.copy_set_param("state", "other"), trust_env=False).status_code == 404
            assert httpx2.get(back, trust_env=False).status_code == 200
            assert login.communicate(timeout=30)[0] == f"Signed in as {person.name}.\n"
        finally:
            login.kill()
    assert sign_on("owner").user.name == person.name
    assert "by its owner" in next(e.detail for e in audit(install.admin, person.name) if e.action == "sso.link")
    assert sign_on("owner", flow=link(install.person())).code is Code.ALREADY_EXISTS


def test_roles_follow_groups_and_the_deactivated_stay_out(install, sign_on):
    assert "in no group" in sign_on("visitor", ["guests"]).message
    assert "visitor" not in str(install.admin.people.list_users(pb.ListUsersRequest()))
    first = sign_on("mover", ["staff", "research"], preferred_username="A Mover")
    assert (first.user.name, first.user.role) == ("a-mover", CREATOR)
    renamed = sign_on("mover", "ops", preferred_username="renamed").user
    assert (renamed.id, renamed.name, renamed.role) == (first.user.id, "a-mover", ADMIN)

    person = Person(install, "a-mover", first.token)
    assert "in no group" in sign_on("mover", []).message
    assert person.people.get_current_user(pb.GetCurrentUserRequest()).user.role == MEMBER
    assert "takes no password" in outcome(person.people.set_password, pb.SetPasswordRequest(password=PASSWORD)).message
    assert all(token.expires_at.seconds for token in person.people.list_tokens(pb.ListTokensRequest()).tokens)
    install.admin.people.deactivate_user(pb.DeactivateUserRequest(name="a-mover"))
    assert "deactivated" in sign_on("mover").message


def test_a_name_opens_no_account_and_an_unused_invite_does(install, sign_on, start):
    invite = install.admin.people.invite_user(pb.InviteUserRequest(name="expected"))
    for taken in ("admin", "expected"):
        user = sign_on(unique("sub"), preferred_username=taken.upper(), email=f"{taken}@example.com").user
        assert user.name.startswith(f"{taken}-") and user.role == MEMBER
    first, second = start(invite=invite.code), start(invite=invite.code)
    assert sign_on("invited", flow=first).user.id == invite.user.id
    assert "wrong, used or expired" in sign_on("late", flow=second).message


def test_a_revoked_token_links_nothing(install, sign_on):
    person = with_password(install)
    flow = link(person)
    person.people.sign_out(pb.SignOutRequest())
    assert "no longer valid" in sign_on("too-late", flow=flow).message


def test_only_the_whole_unchanged_exchange_is_accepted_and_only_once(install, provider, start, sign_on):
    flow, other = start(), start()
    good = {"ticket": flow.ticket, "state": flow.state}
    good["code"] = provider.visit(flow.url, sub="careful", groups=["staff"]).params["code"]

    def finish(**changed):
        return outcome(stranger(install).finish_sso, pb.FinishSsoRequest(**good | changed))

    for changed in ({"state": other.state}, {"ticket": b""}, {"ticket": other.ticket, "state": other.state}):
        assert finish(**changed).code is Code.UNAUTHENTICATED
    assert works(install, finish().token)
    other.url = str(httpx2.URL(other.url).copy_set_param("nonce", "another"))
    for refused in (finish(), sign_on("careful", flow=other), sign_on("altered")):
        assert "did not confirm" in refused.message


def test_the_redirect_is_loopback_or_listed(install):
    assert stranger(install).start_sso(pb.StartSsoRequest(redirect_url=CONSOLE)).flow.url
    for url in ("", f"{CONSOLE}/more", f"{BACK}?next=x", "http://127.0.0.1:1@127.0.0.2/callback"):
        assert outcome(stranger(install).start_sso, pb.StartSsoRequest(redirect_url=url)).code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"CLIENT_ID": ""}, "go together"),
        ({"ISSUER": "http://127.0.0.2"}, "must start with https"),
        ({"ALLOW_UNMAPPED": ""}, "let nobody in"),
    ],
)
def test_unsafe_or_partial_settings_are_refused(given, message):
    settings = {"ISSUER": "https://127.0.0.1", "CLIENT_ID": "coterie", "ALLOW_UNMAPPED": "1"} | given
    with pytest.raises(CoterieError, match=message):
        SsoSettings.read({f"COTERIE_OIDC_{name}": value for name, value in settings.items()})


def test_one_admin_always_remains(install, sign_on):
    admin = install.admin

    def role(by, of, to):
        return by.people.set_user_role, pb.SetUserRoleRequest(name=of.name, role=to)

    admin.people.invite_user(pb.InviteUserRequest(name="never-came", role=ADMIN))
    assert "last admin" in outcome(*role(admin, admin, MEMBER)).message
    assert "last admin" in outcome(admin.people.deactivate_user, pb.DeactivateUserRequest(name="admin")).message
    assert sign_on("chief", flow=link(admin)).user.role == ADMIN

    rival = install.person("admin")
    for targets in [(admin, rival), (rival, admin)] * 3:
        answers = at_once(role(admin, targets[0], MEMBER), role(rival, targets[1], MEMBER))
        (demoted,) = (answer.user.name for answer in answers if not isinstance(answer, CoterieError))
        winner, loser = (rival, admin) if demoted == "admin" else (admin, rival)
        assert outcome(*role(winner, loser, ADMIN)).user.role == ADMIN
    assert outcome(*role(admin, rival, MEMBER)).user.role == MEMBER


def test_a_restart_keeps_locks_and_flows_and_clears_expired_tokens(up, install, start, sign_on):
    admin = install.admin
    person = with_password(install)
    brief = admin.people.create_token(pb.CreateTokenRequest(lifetime_seconds=1)).token
    for _ in range(FREE_TRIES):
        sign_in(install, person.name, "wrong")
    flow = start()
    eventually(lambda: not works(install, brief))
    up.restart()

    assert sign_in(install, person.name).code is Code.UNAUTHENTICATED
    assert sign_on("patient", flow=flow).user.name == "patient"
    current = Person(install, "admin", brief).people.get_current_user
    eventually(lambda: "is not valid" in outcome(current, pb.GetCurrentUserRequest()).message)

    code = admin.json("recover", "admin", "--key-file", up.data / "secret.key")["code"]
    assert stranger(install).redeem_invite(pb.RedeemInviteRequest(code=code)).user.role == ADMIN
