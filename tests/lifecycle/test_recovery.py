"""Hosts that die, drain and fill up, in the embedded set-up. tests/chaos does the like to a cluster."""

import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coterie.client import Code, CoterieError
from coterie.v1 import runs_pb2 as pb
from tests.support.install import Up, eventually
from tests.support.model_server import Answer
from tests.support.scripts import by_persona, calling, delegating, read_until, shown_text, then_report


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_server):
    with Up(tmp_path_factory.mktemp("up")) as up:
        yield up.install(model_server).with_providers()
    assert "Traceback" not in up.log.read_text()


@pytest.fixture
def admin(pool):
    eventually(lambda: len(serving(pool.admin)) == 2, timeout=60)
    return pool.admin


def serving(admin):
    return [host for host in admin.hosts() if not (host.draining or host.isolated)]


def pid_behind(admin, request):
    for host in admin.hosts():
        if any(c.laddr.port == request.peer_port for c in psutil.Process(host.pid).net_connections()):
            return host.pid
    raise LookupError("no host made that request")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_trees_go_on_when_a_host_dies_and_no_finished_step_is_repeated(admin, model, hold, number):
    worker = admin.reader(persona="worker")
    lead = admin.lead(worker, persona="lead")
    model.script = by_persona(
        worker=lambda r: Answer(f"did {r.last_user}", hold=hold, hold_after=1) if r.results else calling("files_list"),
        lead=lambda r: then_report(delegating(worker, task=r.last_user))(r),
    )
    chat = admin.openai().chat.completions.create
    with ThreadPoolExecutor(20) as threads:
        over_http = [
            threads.submit(chat, model=lead, messages=[{"role": "user", "content": f"h{n}"}]) for n in range(10)
        ]
        watched = [threads.submit(admin.run, lead, f"w{n}") for n in range(10)]
        left = [admin.start(lead, f"l{n}") for n in range(10)]
        eventually(lambda: len(model.requests) == 90)
        victim = max(admin.hosts(), key=lambda host: host.sessions)

        os.kill(victim.pid, number)
        eventually(lambda: len(model.requests) == 90 + victim.running)
        hold.set()

        assert [f.result().choices[0].message.content for f in over_http] == [f"did h{n}" for n in range(10)]
        assert [f.result().output for f in watched] == [f"did w{n}" for n in range(10)]
    eventually(lambda: [admin.show(run).output for run in left] == [f"did l{n}" for n in range(10)])
    steps = Counter((request.system.split()[0], len(request.results)) for request in model.requests)
    assert steps == {("lead", 0): 30, ("lead", 1): 30, ("worker", 0): 30, ("worker", 1): 30 + victim.running}
    assert not psutil.pid_exists(victim.pid)


def test_a_watcher_is_told_to_discard_the_dead_hosts_text(admin, model, hold):
    model.play(Answer("lost words", hold=hold, hold_after=1), "The answer.")
    stream = admin.events(pb.StartRunRequest(agent=admin.agent(), text="Go."))
    events = read_until(stream, "text")
    os.kill(pid_behind(admin, model.requests[0]), signal.SIGKILL)
    assert shown_text([*events, *stream]) == "The answer."


@pytest.mark.parametrize("how", ["SIGTERM", "scale"])
def test_a_host_that_drains_finishes_its_steps_first(admin, model, hold, how):
    agent = admin.reader()
    model.script = then_report(Answer(calls=calling("files_list").calls, hold=hold))
    runs = [admin.start(agent) for _ in range(20)]
    eventually(lambda: len(model.requests) == 20)
    before = {host.pid for host in admin.hosts()}
    if how == "SIGTERM":
        os.kill(min(before), signal.SIGTERM)
    else:
        admin.cli("hosts", "scale", 1)
    eventually(lambda: any(host.draining for host in admin.hosts()))
    runs += [admin.start(agent) for _ in range(5)]

    hold.set()

    assert {admin.wait(run).status for run in runs} == {pb.RUN_STATUS_COMPLETED}
    assert len(model.requests) == 50 and not any(request.aborted for request in model.requests)
    eventually(lambda: sum(map(psutil.pid_exists, before)) == 1)
    admin.cli("hosts", "scale", 2)


def test_a_run_that_kills_its_hosts_fails_and_its_neighbours_do_not(admin, model, hold):
    killers = []

    def script(request):
        if request.last_user == "poison":
            killers.append(threading.Thread(target=lambda: os.kill(pid_behind(admin, request), signal.SIGKILL)))
            killers[-1].start()
            return Answer("never", hold=hold)
        # At first the neighbours make no progress, so they look as guilty as the poison.
        return Answer("fine", hold=hold) if len(killers) < 2 else Answer("fine and slow", pace=0.2)

    model.script = script
    agent = admin.agent()
    neighbours = [admin.start(agent, "harmless") for _ in range(12)]
    poison = admin.start(agent, "poison")

    eventually(lambda: admin.show(poison).status == pb.RUN_STATUS_FAILED, timeout=120)
    hold.set()

    assert "ran alone" in admin.show(poison).error and len(killers) <= 6
    assert {admin.wait(run).status for run in neighbours} == {pb.RUN_STATUS_COMPLETED}
    assert admin.run(agent, "harmless", session=poison.session).status == pb.RUN_STATUS_COMPLETED


def test_suspects_do_not_wait_for_each_other_and_can_be_cancelled(admin, model, hold):
    model.play(Answer("ok", hold=hold))
    agent = admin.agent()
    runs = [admin.start(agent) for _ in range(100)]
    for deaths in (1, 2):
        eventually(lambda deaths=deaths: len(model.requests) == 100 * deaths)
        for host in admin.hosts():
            os.kill(host.pid, signal.SIGKILL)
    assert admin.cancel(runs.pop()).status == pb.RUN_STATUS_CANCELLED
    eventually(lambda: len(model.requests) >= 299)
    hold.set()
    assert {admin.wait(run).output for run in runs} == {"ok"}


def test_a_full_host_queues_fairly_then_refuses_and_one_slot_finishes_a_deep_tree(tmp_path, model, hold):
    with Up(tmp_path, "--hosts", "1", "--host-capacity", "1", "--host-queue", "6") as up:
        install = up.install(model).with_providers()
        admin, other = install.admin, install.person()
        agent = admin.agent()
        model.play(Answer("ok", hold=hold))
        flood = [admin.start(agent, "flood") for _ in range(7)]
        with pytest.raises(CoterieError) as refusal:
            admin.start(agent, "flood")
        assert refusal.value.code is Code.RESOURCE_EXHAUSTED and refusal.value.retry_after
        response = admin.http().post(
            "/v1/chat/completions", json={"model": agent, "messages": [{"role": "user", "content": "x"}]}
        )
        assert response.status_code == 429 and int(response.headers["Retry-After"])
        modest = other.start(agent, "modest")

        hold.set()

        assert [other.wait(modest).output, admin.wait(flood[-1]).output] == ["ok", "ok"]
        assert [request.last_user for request in model.requests].index("modest") <= 2

        chain = [admin.agent(persona="leaf")]
        for _ in range(5):
            chain.append(admin.lead(chain[-1], persona=chain[-1]))
        model.script = lambda r: then_report(delegating(r.system.split()[0]))(r) if r.tools else "from the bottom"
        assert admin.run(chain[-1], "Go.").output == "from the bottom"
