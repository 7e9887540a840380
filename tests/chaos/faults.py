"""The faults. Each one breaks something, waits, mends it, and returns once the cluster is whole again."""

import os
import signal
import time
from contextlib import suppress
from functools import partial

from sqlalchemy import bindparam, text

from coterie.client import CoterieError
from coterie.v1.runs_pb2 import ScaleHostsRequest
from coterie_app.settings import SERVICES
from tests.support.install import eventually

HOSTS = 3
_STRANDED = text("SELECT count(*) FROM sessions WHERE id IN :ids AND active AND (owner IS NULL OR owner IN :dead)")
_STRANDED = _STRANDED.bindparams(bindparam("ids", expanding=True), bindparam("dead", expanding=True))


class Faults:
    def __init__(self, cluster, admin, database, chance):
        self.cluster, self.admin, self.database, self.chance = cluster, admin, database, chance
        self.thaws = []

    def catalog(self):
        """By name. A fault that takes hosts away returns the seconds until all their sessions had new ones."""
        cluster, pick = self.cluster, self.chance.choice
        servers = {
            "the etcd leader": cluster.etcd.leader,
            "NATS": lambda: cluster.nats,
            "PostgreSQL": lambda: cluster.postgres,
        }
        servers |= {f"a {name}": partial(pick, cluster.services[name]) for name in SERVICES}
        return {
            "kill a host": partial(self.signal_host, signal.SIGKILL),
            "freeze a host": partial(self.signal_host, signal.SIGSTOP),
            "terminate a host": partial(self.signal_host, signal.SIGTERM),
            "depose a live host": self.depose,
            "remove and add hosts": self.scale,
            "kill a Ray node": partial(self.lose_node, frozen=False),
            "freeze a Ray node": partial(self.lose_node, frozen=True),
            "kill the Ray head": self.kill_head,
            "wipe NATS": self.wipe_nats,
            "kill all of etcd": partial(self.kill, lambda: cluster.etcd),
            "kill one of each service": lambda: self.restart([pick(cluster.services[name]) for name in SERVICES]),
            "kill every service": lambda: self.restart([each for name in SERVICES for each in cluster.services[name]]),
            **{f"kill {name}": partial(self.kill, find) for name, find in servers.items()},
            **{f"freeze {name}": partial(self.freeze, find) for name, find in servers.items()},
        }

    def sql(self, statement, **values):
        with self.database.begin() as connection:
            result = connection.execute(text(statement) if isinstance(statement, str) else statement, values)
            return result.scalars().all() if result.returns_rows else None

    def serving(self):
        with suppress(CoterieError):
            return [host for host in self.admin.hosts() if not (host.draining or host.isolated)]
        return []

    def settle(self, hosts=HOSTS):
        def whole():
            time.sleep(0.2)
            return len(self.serving()) == hosts

        eventually(whole, timeout=90)
        self.cluster.wait_until_ready()

    def busiest(self):
        return max(eventually(self.serving), key=lambda host: host.sessions)

    def recovery(self, hosts, strike):
        dead = [host.id for host in hosts]
        strike()
        began = time.monotonic()
        owned = [
            i for host in dead for i in self.sql("SELECT id FROM sessions WHERE active AND owner = :host", host=host)
        ]

        def moved():
            time.sleep(0.1)
            return not self.sql(_STRANDED, ids=owned, dead=dead)[0]

        eventually(moved, timeout=90)
        return time.monotonic() - began if owned else None

    def signal_host(self, number):
        host = self.busiest()
        seconds = self.recovery([host], lambda: os.kill(host.pid, number))
        with suppress(ProcessLookupError):
            self.thaws.append(time.monotonic())
            os.kill(host.pid, signal.SIGCONT)
        return seconds

    def depose(self):
        """What a supervisor does to a host that it wrongly takes for dead. Only the fence stops the host then."""
        self.thaws.append(time.monotonic())
        self.sql(
            "UPDATE sessions SET owner = NULL, epoch = epoch + 1 WHERE active AND owner = :host", host=self.busiest().id
        )
        time.sleep(3)

    def scale(self):
        for hosts in (1, HOSTS):
            self.admin.runner.scale_hosts(ScaleHostsRequest(hosts=hosts))
            self.settle(hosts)

    def lose_node(self, frozen):
        hosts = eventually(self.serving)
        node = max(self.cluster.ray.workers, key=lambda node: sum(host.pid in node.pids() for host in hosts))
        pids = node.pids()
        seconds = self.recovery([host for host in hosts if host.pid in pids], node.freeze if frozen else node.kill)
        self.thaws.append(time.monotonic())
        node.thaw()
        time.sleep(2)
        node.restart()
        return seconds

    def kill_head(self):
        """A new head knows nothing of the old nodes, so whatever runs them restarts them too."""
        ray = self.cluster.ray
        ray.head.kill()
        time.sleep(3)
        for worker in ray.workers:
            worker.kill()
        ray.start()

    def wipe_nats(self):
        """With a host killed meanwhile, so that there are wake-ups to lose."""
        self.cluster.nats.kill()
        self.cluster.nats.wipe()
        seconds = self.signal_host(signal.SIGKILL)
        self.cluster.nats.start()
        return seconds

    def kill(self, find):
        server = find()
        server.kill()
        time.sleep(self.chance.uniform(1, 4))
        server.start()

    def freeze(self, find):
        server = find()
        server.freeze()
        time.sleep(self.chance.uniform(2, 12))
        server.thaw()

    def restart(self, processes):
        for process in processes:
            process.kill()
        time.sleep(self.chance.uniform(0, 2))
        for process in processes:
            process.launch()
        for process in processes:
            process.wait_until_ready(120)
