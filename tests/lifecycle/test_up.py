import os
import signal
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from coterie.v1 import runs_pb2 as pb
from scripts.cluster import COTERIE, Cluster
from scripts.servers import free_port
from tests.support.install import Up, eventually
from tests.support.model_server import Answer
from tests.support.scripts import by_persona, delegating, read_until, shown_text, then_report


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def refusal(*flags):
    done = subprocess.run([*COTERIE, "up", *map(str, flags)], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def test_a_first_start_and_a_restart(tmp_path, model, hold):
    with Up(tmp_path) as up:
        install = up.install(model)
        admin = install.admin
        assert (up.data / "admin.token").stat().st_mode & 0o777 == 0o600
        saved = {"COTERIE_URL": "", "COTERIE_TOKEN": "", "XDG_CONFIG_HOME": str(tmp_path / "config")}
        assert len(admin.json("status", env=saved)["hosts"]) == 2
        listening = {c.laddr.ip for pid in up.pids() for c in psutil.Process(pid).net_connections() if not c.raddr}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert "in use by another `coterie up`" in refusal("--data", up.data, "--port", free_port(2))

        worker = admin.agent(persona="worker")
        lead = admin.lead(worker, persona="lead")
        assert "coterie provider add" in admin.cli("run", lead, "Anyone?", code=1).err
        install.provider()
        done = admin.run(lead, "Remember 42.")
        model.script = by_persona(
            worker=Answer("the part", hold=hold, hold_after=1), lead=then_report(delegating(worker))
        )
        stream = admin.events(
            pb.StartRunRequest(agent=lead, text="Go on.", session=done.session, detail=pb.DETAIL_TREE)
        )
        events = read_until(stream, "text")

        up.stop()
        assert up.wait() == 0
        hold.set()
        up.start()

        events += stream
        assert shown_text(events) == events[-1].finished.output == "the part"
        assert [m.text for m in model.requests[-1].messages][:3] == ["Remember 42.", "ok", "Go on."]
        assert admin.show(done) == done
    assert "Traceback" not in up.log.read_text()

    (up.data / "secret.key").write_text("0" * 64)
    assert "not the one that this organization was made with" in refusal("--data", up.data, "--port", up.port)
    (up.data / "secret.key").unlink()
    assert "key file" in refusal("--data", up.data, "--port", up.port)


@pytest.mark.parametrize(
    ("number", "when"), [(signal.SIGINT, "ready"), (signal.SIGKILL, "ready"), (signal.SIGKILL, "starting")]
)
def test_nothing_is_left_behind(tmp_path, number, when):
    """Not through Up, whose keeper would clean up after it."""
    command = [*COTERIE, "up", "--data", tmp_path, "--port", str(free_port(2))]
    with subprocess.Popen(
        command, env=os.environ | Up(tmp_path).env, stdout=subprocess.PIPE, start_new_session=True
    ) as up:
        try:
            root = psutil.Process(up.pid)
            if when == "ready":
                assert b"ready" in up.stdout.readline()
            eventually(lambda: len(root.children(recursive=True)) > 2)
            children = root.children(recursive=True)
            ray_folder = root.children()[0].cwd()
            os.killpg(up.pid, number)
            assert up.wait(30) == (0 if number == signal.SIGINT else -number)
        finally:
            up.kill()
    eventually(lambda: not alive(children) and not os.path.exists(ray_folder), timeout=10)
    assert not [p for p in psutil.process_iter(["cmdline"]) if ray_folder in " ".join(p.info["cmdline"] or ())]


def test_a_run_that_nobody_watches_survives_kill_9(tmp_path, model, hold):
    keys = {"OPENAI_API_KEY": "sk-adopted-key", "OPENAI_BASE_URL": f"{model.url}/v1"}
    with Up(tmp_path, "--hosts", "1", env=keys) as up:
        admin = up.install(model).admin
        assert [provider["default"] for provider in admin.json("provider", "list")] == [True]
        model.play(Answer("never", hold=hold), "Finished after all.")
        run = admin.start(admin.agent())
        eventually(lambda: model.requests)

        up.restart()

        eventually(lambda: admin.show(run).output == "Finished after all.")
        assert [request.key for request in model.requests] == ["sk-adopted-key"] * 2


@pytest.mark.parametrize(("offset", "use"), [(0, "HTTP"), (1, "gRPC")])
def test_a_taken_port_is_explained(tmp_path, offset, use):
    port = free_port(2)
    with socket.create_server(("127.0.0.1", port + offset)):
        assert f"port {port + offset}, for {use}, is in use" in refusal("--data", tmp_path, "--port", port)


def test_another_address_needs_tls(tmp_path):
    assert "COTERIE_TLS_CERT" in refusal("--data", tmp_path, "--bind", "0.0.0.0")


def test_a_database_that_is_not_there_is_named_without_its_password(tmp_path):
    url = f"postgresql://coterie:hunter2@127.0.0.1:{free_port()}/coterie"
    error = refusal("--data", tmp_path, "--port", free_port(2), "--database", url)
    assert "cannot open the database" in error and "hunter2" not in error


def test_up_takes_any_mix_of_real_servers(tmp_path, model):
    cluster = Cluster(tmp_path / "servers")
    try:
        cluster.start_servers()
        flags = {"--etcd": cluster.etcd.url, "--nats": cluster.nats.url, "--database": cluster.postgres.url}
        flags["--ray"] = cluster.ray.address
        ray = {name: value for name, value in cluster.environment.items() if name.startswith("RAY_")}
        for number, chosen in enumerate([("--etcd", "--ray"), ("--nats", "--database")]):
            with Up(
                tmp_path / str(number), "--hosts", "1", *(f"{flag}={flags[flag]}" for flag in chosen), env=ray
            ) as up:
                install = up.install(model)
                install.provider()
                assert install.admin.run(install.admin.agent(), "Go.").output == "ok"
                stores = {path.name for path in up.data.glob("*.db")}
                assert stores == ({"records.db"} if "--etcd" in chosen else {"registry.db"})
                (host,) = install.admin.hosts()
                assert (host.pid in cluster.ray.head.pids()) == ("--ray" in chosen)
            eventually(lambda pid=host.pid: not psutil.pid_exists(pid))
    finally:
        cluster.stop()
