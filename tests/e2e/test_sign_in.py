import pytest

from coterie import limits
from coterie.client import Code, CoterieError
from coterie.v1 import people_pb2 as pb
from coterie_registry.passwords import FREE_TRIES, lock_seconds
from tests.support.accounts import PASSWORD, at_once, audit, outcome, sign_in, stranger, with_password, works
from tests.support.install import Person, eventually, unique

SAVED = {"COTERIE_TOKEN": ""}


def tokens(person):
    return list(person.people.list_tokens(pb.ListTokensRequest(page_size=1000)).tokens)


def test_a_password_signs_in_for_thirty_days_and_logout_ends_that(up, install, admin):
    person = install.person()
    assert "12 to 256" in person.cli("password", "--stdin", stdin=b"short\n", code=1).err
    person.cli("password", "--stdin", stdin=b"the first password\n")
    for current, code in (("", Code.INVALID_ARGUMENT), ("not the first one", Code.UNAUTHENTICATED)):
        request = pb.SetPasswordRequest(password=PASSWORD, current_password=current)
        assert outcome(person.people.set_password, request).code is code
    person.cli("password", "--stdin", stdin=f"the first password\n{PASSWORD}\n".encode())
    assert sign_in(install, person.name, "the first password").code is Code.UNAUTHENTICATED

    token = person.json("login", "--user", person.name.upper(), "--stdin", stdin=PASSWORD.encode(), env=SAVED)["token"]
    (session,) = (t for t in tokens(person) if t.HasField("expires_at"))
    assert round((session.expires_at.seconds - session.created_at.seconds) / 86400) == 30
    assert person.json("tokens", "create", "--days", 90, env=SAVED)["expires_at"] == session.expires_at.ToJsonString()
    assert works(install, token)
    person.cli("logout")
    assert not works(install, token) and works(install, person.token)

    done = [e for e in audit(admin) if e.actor == person.name and not e.refused]
    expected = "invite.redeem password.set password.set user.sign_in token.create token.revoke"
    assert [e.action for e in done] == expected.split()
    assert "admin holds this account until" in audit(admin, person.name)[0].detail
    stored = b"".join(path.read_bytes() for path in (*up.data.glob("*.db*"), up.log))
    assert b"$argon2id$" in stored and PASSWORD.encode() not in stored and token.encode() not in stored


def test_every_refusal_reads_the_same_and_typed_names_stay_out_of_the_log(up, install, admin):
    wrong, closed, without = with_password(install), with_password(install), install.person()
    admin.people.deactivate_user(pb.DeactivateUserRequest(name=closed.name))
    tries = [(wrong.name, "wrong"), (closed.name, PASSWORD), (without.name, ""), ("typed-secret", ""), ("\0/", "")]
    assert len({(a.code, a.message) for a in (sign_in(install, *pair) for pair in tries)}) == 1
    assert [e.detail for e in audit(admin, wrong.name) if e.refused] == ["a wrong password, 1 in a row"]
    assert not [path for path in (*up.data.glob("*.db*"), up.log) if b"typed-secret" in path.read_bytes()]

    before = len(audit(admin, ""))
    for number in range(50):
        outcome(stranger(install).redeem_invite, pb.RedeemInviteRequest(code=f"inv_{number}"))
    assert len(audit(admin, "")) - before <= 2


def test_guesses_sent_at_once_lock_the_password_until_recovery(up, install, admin):
    person = with_password(install)
    guess = (stranger(install).sign_in, pb.SignInRequest(name=person.name, password="wrong"))
    answers = at_once(*[guess] * (FREE_TRIES + 3))
    assert sum("wrong password" in e.detail for e in audit(admin, person.name)) == FREE_TRIES
    assert sign_in(install, person.name).message == answers[0].message and works(install, person.token)

    redeem = pb.RedeemInviteRequest(code=admin.json("recover", person.name, "--data", up.data)["code"])
    back = Person(install, person.name, stranger(install).redeem_invite(redeem).token)
    assert outcome(stranger(install).redeem_invite, redeem).code is Code.UNAUTHENTICATED
    assert sign_in(install, person.name).code is Code.UNAUTHENTICATED
    back.people.set_password(pb.SetPasswordRequest(password="a new passphrase"))
    assert works(install, sign_in(install, person.name, "a new passphrase").token)
    assert [e.actor for e in audit(admin, person.name) if e.action == "user.recover"] == ["(operator)"]


def test_the_lock_doubles_up_to_a_quarter_of_an_hour():
    assert [lock_seconds(tries) for tries in (4, 5, 6, 8, 9, 10**6)] == [0, 60, 120, 480, 900, 900]


def test_recovery_takes_the_operators_key(up, install, admin, tmp_path):
    (tmp_path / "key").write_text("k" * 64)
    flags = ("--key-file", tmp_path / "key", "--registry", install.grpc_address)
    assert "is not the key" in admin.cli("recover", "admin", *flags, code=1).err
    assert admin.http().post("/coterie.internal.v1.RecoveryService/RecoverAccount", json={}).status_code == 404


def test_the_last_way_in_cannot_be_revoked(install):
    person = install.person()
    person.people.create_token(pb.CreateTokenRequest(lifetime_seconds=3600))
    assert "last way in" in outcome(person.people.sign_out, pb.SignOutRequest()).message

    twin = Person(install, person.name, person.people.create_token(pb.CreateTokenRequest()).token)
    at_once(*((holder.people.sign_out, pb.SignOutRequest()) for holder in (person, twin)))
    assert works(install, person.token) != works(install, twin.token)


def test_expired_tokens_stop_counting_and_deactivation_ends_the_rest(install, admin):
    person = with_password(install)
    made = [person.people.create_token(pb.CreateTokenRequest()).token for _ in range(limits.TOKENS_PER_PERSON - 2)]
    brief = person.people.create_token(pb.CreateTokenRequest(lifetime_seconds=1)).token
    eventually(lambda: not works(install, brief))
    first = sign_in(install, person.name).token
    assert "revoke one first" in outcome(person.people.create_token, pb.CreateTokenRequest()).message
    assert works(install, sign_in(install, person.name).token) and not works(install, first)

    admin.cli("users", "deactivate", person.name)
    assert not works(install, person.token)
    assert not admin.json("users", "reactivate", person.name)["needs_recovery"]
    assert not any(works(install, token) for token in (person.token, *made))
    assert works(install, sign_in(install, person.name).token)


def test_deactivation_ends_an_open_invite(install, admin):
    invite = pb.InviteUserRequest(name=unique("gone"))
    code = admin.people.invite_user(invite).code
    admin.people.deactivate_user(pb.DeactivateUserRequest(name=invite.name))
    assert "is deactivated" in outcome(admin.people.invite_user, invite).message
    admin.people.reactivate_user(pb.ReactivateUserRequest(name=invite.name))
    with pytest.raises(CoterieError, match="wrong, used or expired"):
        stranger(install).redeem_invite(pb.RedeemInviteRequest(code=code))


def test_only_an_admin_changes_roles_and_accounts(install, admin):
    person = install.person()
    assert admin.json("users", "role", person.name, "creator")["role"] == "creator"
    assert person.agent() and audit(admin, person.name)[-1].detail == "member -> creator"
    for call, request in (
        (person.people.set_user_role, pb.SetUserRoleRequest(name=person.name, role=pb.PLATFORM_ROLE_ADMIN)),
        (person.people.deactivate_user, pb.DeactivateUserRequest(name="admin")),
        (person.people.reactivate_user, pb.ReactivateUserRequest(name="admin")),
    ):
        assert outcome(call, request).code is Code.PERMISSION_DENIED
