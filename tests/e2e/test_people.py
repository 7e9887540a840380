import grpc
import pytest

from coterie.client import Client, Code, CoterieError
from coterie.rpc.calling import TLS_NAME, bearer
from coterie.rpc.rules import RULES, Rule
from coterie.v1 import agents_pb2, people_pb2, providers_pb2
from coterie.v1 import runs_pb2 as pb
from coterie.v1.runs_pb2_grpc import RunnerServiceStub
from coterie_app.services import PUBLIC_SERVICES
from tests.support.install import KEY, Person, unique
from tests.support.scripts import by_persona, calling, delegating, then_report


def refusal(call, *arguments, **options):
    with pytest.raises(CoterieError) as caught:
        call(*arguments, **options)
    return caught.value


def status_of(channel, method, metadata):
    """Any kind of method can be called as a stream both ways."""
    try:
        list(channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=10))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("token", [None, "cot_wrong"])
def test_every_call_needs_a_token(install, token):
    methods = [m for service in PUBLIC_SERVICES for m in service.methods if RULES[m.full_name] is not Rule.OPEN]
    with grpc.insecure_channel(install.grpc_address) as channel:
        paths = (f"/{method.containing_service.full_name}/{method.name}" for method in methods)
        assert {status_of(channel, path, token and bearer(token)) for path in paths} == {
            grpc.StatusCode.UNAUTHENTICATED
        }
    http = Person(install, "nobody", token or "x").http()
    assert [http.get("/v1/models").status_code, http.post("/v1/chat/completions", json={}).status_code] == [401, 401]


def test_internal_calls_are_closed_even_to_admins(install, admin):
    host = admin.hosts()[0].address
    for address, method in [
        (install.grpc_address, "DirectoryService/Watch"),
        (install.grpc_address, "DelegationService/Delegate"),
        (install.grpc_address, "RelayService/Publish"),
        (install.grpc_address, "MultiplexService/Carry"),
        (host, "HostService/StartChild"),
        (host, "HostService/Drain"),
    ]:
        with grpc.insecure_channel(address) as channel:
            path = f"/coterie.internal.v1.{method}"
            assert status_of(channel, path, bearer(admin.token)) == grpc.StatusCode.PERMISSION_DENIED
        assert admin.http().post(path, json={}).status_code == 404


def test_dialling_a_host_or_setting_a_header_claims_nobody(cluster, servers, model):
    person, agent = cluster.person(), cluster.admin.agent()
    address = person.hosts()[0].address
    claims = (("x-coterie-user", "admin"), ("coterie-principal", "admin"))
    credentials = grpc.ssl_channel_credentials(servers.tls.read()[0])
    with grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", TLS_NAME)]) as channel:
        assert status_of(channel, "/coterie.v1.RunnerService/StartRun", claims) == grpc.StatusCode.UNAUTHENTICATED
        request = pb.StartRunRequest(agent=agent, text="Go.")
        *_, last = RunnerServiceStub(channel).StartRun(request, metadata=bearer(person.token) + claims)
        assert last.update.events[-1].finished.user == person.name
    for port in (address.rpartition(":")[2], *(ports[0] for ports in servers.ports.values())):
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            assert status_of(channel, "/grpc.health.v1.Health/Check", ()) == grpc.StatusCode.UNAVAILABLE


def test_an_invite_works_once_and_only_for_someone_new(admin):
    name = unique("Ana")
    stale, code = (admin.json("users", "invite", f" {name} ")["code"] for _ in range(2))
    assert "wrong, used or expired" in admin.cli("login", "--invite", stale, code=1).err
    home = {"COTERIE_TOKEN": "", "XDG_CONFIG_HOME": str(admin.install.folder / name)}
    assert admin.json("login", "--invite", code, env=home)["token"].startswith("cot_")
    assert admin.json("whoami", env=home | {"COTERIE_URL": ""})["name"] == name.lower()

    assert "wrong, used or expired" in admin.cli("login", "--invite", code, code=1).err
    assert "already signed in" in admin.cli("users", "invite", name, code=1).err


def test_a_write_through_one_replica_is_in_force_at_all_of_them(cluster, servers, model):
    admin = cluster.admin
    for _ in range(10):
        made = admin.people.create_token(people_pb2.CreateTokenRequest())
        other = Client(servers.urls[1], made.token)
        assert other.run(admin.agent(), "Go.").output == "ok"
        admin.people.revoke_token(people_pb2.RevokeTokenRequest(id=made.id))
        assert refusal(other.people.get_current_user, people_pb2.GetCurrentUserRequest()).code is Code.UNAUTHENTICATED


def test_secrets_are_not_in_the_stores_replies_or_logs(up, install, admin, model, tmp_path):
    person = install.person()
    admin.run(admin.agent(), "Go.")
    assert model.requests[0].key == KEY
    admin.cli("export", tmp_path)
    stored = [path for path in (*up.data.glob("*.db*"), up.log, *tmp_path.rglob("*")) if path.is_file()]
    everything = b"".join(path.read_bytes() for path in stored) + admin.cli("provider", "list", "--json").stdout
    assert not [secret for secret in (KEY, admin.token, person.token) if secret.encode() in everything]
    assert {path.stat().st_mode & 0o077 for path in up.data.iterdir()} == {0}


@pytest.mark.both_setups
def test_runs_and_personal_files_are_private_even_from_admins(install, admin, model):
    person, agent = install.person(), admin.reader()
    run = person.run(agent, "Private.")
    person.put(agent, "diary.md", "PRIVATE")
    path = f"users/{person.name}/workspace/diary.md"

    for call in (admin.show, admin.wait, admin.cancel):
        assert refusal(call, run).code is Code.NOT_FOUND
    assert refusal(admin.run, agent, "Go on.", session=run.session).code is Code.NOT_FOUND
    assert refusal(admin.runner.list_runs, pb.ListRunsRequest(session=run.session)).code is Code.NOT_FOUND
    assert not admin.runner.list_runs(pb.ListRunsRequest(agent=agent)).runs
    assert refusal(admin.get, agent, path).code is Code.PERMISSION_DENIED and admin.ls(agent, "users") == []
    model.script = then_report(calling("files_read", path=path))
    assert "PRIVATE" not in admin.run(agent, "Go.").output and person.run(agent, "Go.").output == "PRIVATE"


def test_a_member_uses_agents_and_builds_none(install, admin, model):
    person = install.person()
    agent = admin.reader(
        persona="SECRET persona", description="Helps", files={"config/context/a.md": "x", "knowledge/k": "y"}
    )
    assert "SECRET" not in person.cli("agents", "show", agent, "--json").out and person.ls(agent) == ["knowledge/k"]
    for refused in (
        refusal(person.agent),
        refusal(person.change, agent, persona="Mine"),
        refusal(person.runner.get_prompt, pb.GetPromptRequest(agent=agent)),
        refusal(person.get, agent, "config/context/a.md"),
        refusal(person.put, agent, "knowledge/k", "z"),
        refusal(person.put, agent, "workspace/w", "z"),
        refusal(person.providers.remove_provider, providers_pb2.RemoveProviderRequest(name="openai")),
        refusal(person.people.invite_user, people_pb2.InviteUserRequest(name="friend")),
        refusal(person.runner.scale_hosts, pb.ScaleHostsRequest(hosts=1)),
    ):
        assert refused.code is Code.PERMISSION_DENIED


def test_a_restricted_agent_looks_missing(install, admin):
    person, name = install.person(), unique("hidden")
    missing = refusal(person.run, name, "Go.")
    admin.agent(name, visibility="VISIBILITY_RESTRICTED")
    for forbidden in (
        refusal(person.run, name, "Go."),
        refusal(person.agents.get_agent, agents_pb2.GetAgentRequest(name=name)),
    ):
        assert (forbidden.code, forbidden.message) == (missing.code, missing.message)


def test_delegation_reaches_no_further_than_the_person(install, admin, model):
    editor, viewer = install.person(), install.person()
    worker, hidden = admin.agent(persona="worker"), admin.agent(visibility="VISIBILITY_RESTRICTED")
    lead = admin.lead(worker, hidden, persona="lead", members={editor.name: "ROLE_EDITOR"})
    model.script = by_persona(worker="done", lead=then_report(delegating(worker, hidden)))

    run = editor.run(lead, "Go.")
    assert run.output.startswith("done | Error") and [editor.show(child).user for child in run.children] == [
        editor.name
    ]
    assert hidden not in str(model.requests[0].body)

    run = viewer.run(lead, "Go.")
    assert "delegating takes editor" in run.output and not run.children and not model.requests[-1].tools
