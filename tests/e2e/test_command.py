import signal
import subprocess
import sys

import pytest

from scripts.cluster import COTERIE
from scripts.servers import free_port
from tests.support.install import eventually, unique
from tests.support.model_server import Answer, Fail


def test_an_agent_needs_only_a_name_and_can_be_copied(admin, model):
    name = unique("plain")
    admin.cli("agents", "create", f" {name.upper()}")
    assert admin.cli("run", name, "-", stdin=b"\xef\xbb\xbfHello").out == "ok\n"
    assert (model.requests[0].model, model.requests[0].tools, model.requests[0].last_user) == ("m", {}, "Hello")

    admin.cli("files", "put", name, "knowledge/a.bin", stdin=b"\0\xff")
    admin.cli("files", "put", name, "workspace/b", stdin=b"stays behind")
    copy = admin.json("agents", "duplicate", name)["name"]
    assert [file["path"] for file in admin.json("files", "ls", copy)] == ["knowledge/a.bin"]
    assert admin.cli("files", "get", copy, "knowledge/a.bin").stdout == b"\0\xff"
    assert "is taken" in admin.cli("agents", "create", copy, code=1).err

    admin.cli("agents", "retire", copy)
    assert copy not in [agent["name"] for agent in admin.json("agents", "list")]
    admin.cli("agents", "restore", copy)
    assert admin.json("run", copy, "Go.")["status"] == "completed"


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_key_is_checked_and_can_be_changed(admin, model, kind):
    name, url = unique("checked"), f"{model.url}/v1"
    add = ("provider", "add", name, "--kind", kind, "--base-url", url, "--model", "m", "--key-env", "THE_KEY")
    model.key = "sk-the-right-one"
    assert "THE_KEY is not set" in admin.cli(*add, code=1).err
    assert "sk-the-wrong-one" not in admin.cli(*add, env={"THE_KEY": "sk-the-wrong-one"}, code=1).err
    admin.cli(*add, env={"THE_KEY": "sk-the-right-one\n"})
    agent = admin.agent(model=f"{name}/m")
    assert admin.run(agent, "Go.").output == "ok"

    model.key = "sk-the-next-one"
    admin.cli("provider", "update", name, "--key-env", "THE_KEY", env={"THE_KEY": model.key})
    assert admin.run(agent, "Go.").output == "ok"
    moved = admin.cli("provider", "update", name, "--base-url", f"http://127.0.0.1:{free_port()}", code=1)
    assert "never sent to a new address" in moved.err

    admin.cli("provider", "remove", name)
    assert "coterie provider add" in admin.run(agent, "Go.").error


def test_the_default_model_can_be_changed(admin, model):
    try:
        assert admin.json("provider", "default", "Anthropic/big") == {"default_model": "anthropic/big"}
        assert admin.run(admin.agent(), "Go.").model == "anthropic/big"
    finally:
        admin.cli("provider", "default", "openai")


@pytest.mark.parametrize(
    ("arguments", "code", "error"),
    [
        (["rnu"], 2, "did you mean 'run'"),
        (["run", "only-an-agent"], 2, "TEXT"),
        (["provider", "add", "p", "--model", "m"], 2, "--kind"),
        (["run", "nobody", "Go.", "--json"], 1, "no agent 'nobody'"),
        (["runs", "show", "nope"], 1, "no run 'nope'"),
        (["apply", "/no/such/folder"], 1, "/no/such/folder"),
        (["agents", "create", "two words"], 1, "as in 'two-words'"),
    ],
)
def test_errors_are_short_and_go_to_standard_error(admin, arguments, code, error):
    done = admin.cli(*arguments, code=code)
    assert error in done.err and len(done.err.splitlines()) <= 2 and not done.out


def test_a_server_that_is_not_there_is_named(admin):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"cannot reach Coterie at {url}" in admin.cli("status", env={"COTERIE_URL": url}, code=1).err


def test_a_failed_run_exits_with_one(admin, model):
    model.play(Fail(400, "no such model"))
    agent = admin.agent()
    assert admin.json("run", agent, "Go.", code=1)["status"] == "failed"
    assert "no such model" in admin.cli("run", agent, "Go.", code=1).err


def test_detach_then_cancel(admin, model, hold):
    model.play(Answer("never", hold=hold))
    run = admin.json("run", admin.agent(), "Go.", "--detach")
    assert sum(host["sessions"] for host in admin.json("status")["hosts"]) >= 1
    assert admin.json("runs", "cancel", run["id"])["status"] == "cancelled"
    admin.cli("runs", "wait", run["id"], code=1)


def test_the_answer_streams_and_ctrl_c_cancels_it(admin, model, hold):
    model.play(Answer("First and never the rest", hold=hold, hold_after=1))
    agent = admin.agent()
    with subprocess.Popen([*COTERIE, "run", agent, "Go."], env=admin.environment(), stdout=subprocess.PIPE) as command:
        assert command.stdout.read(5) == b"First"
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 1
    assert admin.json("runs", "list", "--agent", agent)[0]["status"] == "cancelled"


@pytest.mark.parametrize(("retry", "to_file"), [("Half of it all.", False), ("Another answer.", True)])
def test_a_retry_shows_no_text_twice(admin, model, tmp_path, retry, to_file):
    model.play(Answer("Half of something", pace=0.2, cut_after=2), retry)
    command = [*COTERIE, "run", admin.agent(), "Go."]
    with (tmp_path / "out").open("wb") as file:
        done = subprocess.run(command, env=admin.environment(), stdout=file if to_file else subprocess.PIPE, check=True)
    assert (done.stdout or (tmp_path / "out").read_bytes()).decode() == retry + "\n"


def test_chat_keeps_one_session(admin, model):
    model.script = lambda request: f"{len(request.messages)} so far"
    assert admin.cli("chat", admin.agent(), stdin=b"one\n\ntwo\n").out == "1 so far\n3 so far\n"
    eventually(lambda: not any(host.sessions for host in admin.hosts()))


def test_client_commands_import_nothing_heavy():
    script = """
import sys
from coterie_app import cli
for name in cli.coterie.list_commands(None):
    cli.coterie.get_command(None, name)
print(*{"ray", "openai", "anthropic", "grpc", "aiohttp", "sqlalchemy", "asyncio"} & sys.modules.keys())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"
