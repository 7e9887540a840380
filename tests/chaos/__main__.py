"""The fault test: `python -m tests.chaos [--long] [--seed N]`.

It runs in a network namespace of its own, as several Ray nodes on one machine need.
"""

import argparse
import fcntl
import os
import random
import shutil
import socket
import struct
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from sqlalchemy import NullPool, create_engine, make_url

from scripts.cluster import Cluster
from tests.chaos import load
from tests.chaos.checker import WITNESS, Checker
from tests.chaos.faults import HOSTS, Faults
from tests.support.install import Install, eventually
from tests.support.model_server import ModelServer

CLIENTS = 200
SHORT = (
    *("kill a host", "freeze a Ray node", "terminate a host", "depose a live host", "kill the Ray head"),
    *("kill one of each service", "kill the etcd leader", "wipe NATS", "kill PostgreSQL"),
)
# The promised seconds. Only the long test, which is run on a quiet machine, holds the cluster to them.
PROMISED = {"kill a host": 5, "wipe NATS": 5, "freeze a host": 15, "kill a Ray node": 15, "freeze a Ray node": 15}


def enter_namespace():
    if "CHAOS_NAMESPACE" not in os.environ:
        as_user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
        command = ["unshare", *as_user, "--net", sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
        os.execvpe("unshare", command, {**os.environ, "CHAOS_NAMESPACE": "1"})
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    assert set(psutil.net_if_addrs()) == {"lo"}


def report(checker):
    for problem, examples in checker.problems.items():
        print(f"  {problem}: {len(examples)} times, as in {examples[0]}")


def run(options, folder, cluster, model):
    install = Install(cluster.urls[0], cluster.token, folder, model)
    install.provider()
    load.set_up(install.admin)
    model.script = load.model_script
    database = create_engine(make_url(cluster.postgres.url).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    chance = random.Random(options.seed)
    faults = Faults(cluster, install.admin, database, chance)
    faults.sql(WITNESS)
    faults.settle()
    catalog = faults.catalog()
    names = options.only or (list(catalog) * options.rounds if options.long else list(SHORT))
    chance.shuffle(names)
    tokens = [install.person().token for _ in range(4)]
    work = load.Load(cluster.urls, tokens, CLIENTS, options.seed)

    def check():
        with database.connect() as connection:
            return Checker(connection, list(work.jobs), list(model.requests), faults.thaws)

    work.start()
    time.sleep(5)
    recoveries = defaultdict(list)
    for name in names:
        began = time.monotonic()
        (active,) = faults.sql("SELECT count(*) FROM sessions WHERE active")
        if seconds := catalog[name]():
            recoveries[name].append(round(seconds, 1))
        faults.settle()
        print(
            f"{name}, with {active} sessions under way: whole again after {time.monotonic() - began:.1f} s", flush=True
        )
        time.sleep(chance.uniform(0, 2))
    all_left = work.finish(timeout=120)
    with suppress(AssertionError):  # The checker names what is left.
        eventually(lambda: time.sleep(0.3) or not faults.sql("SELECT id FROM sessions WHERE active"), timeout=90)
    checker = check()
    if not all_left:
        checker.problems["a client is still waiting"].append("")
    for problem in (*model.rejected, *model.errors):
        checker.problems["the model server refused a request"].append(problem)
    for name, times in recoveries.items():
        print(f"{name}: its sessions had new hosts after {', '.join(map(str, times))} s")
        if options.long and max(times) > PROMISED.get(name, max(times)):
            checker.problems["a recovery was late"].append(name)
    print(f"{len(checker.runs)} runs and {len(model.requests)} model calls; {checker.repeated_calls} were cut off")
    report(checker)
    if checker.problems:
        return False
    print("No problems. Now with the fence broken:", flush=True)
    Path(os.environ["BREAK_FENCE"]).touch()
    work.start()
    time.sleep(3)
    faults.depose()
    report(broken := check())
    return "a stale host wrote" in broken.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--long", action="store_true", help="every fault, and the promised recovery times")
    parser.add_argument("--rounds", type=int, default=2, help="of every fault, with --long")
    parser.add_argument("--only", action="append", metavar="FAULT")
    options = parser.parse_args()
    enter_namespace()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    path = [str(Path(__file__).with_name("sabotage")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": ":".join(path), "BREAK_FENCE": str(folder / "break"), "COTERIE_HOSTS": str(HOSTS)}
    print(f"Seed {options.seed}. The logs are in {folder}, and stay there if the test fails.", flush=True)
    with ModelServer() as model, Cluster(folder, etcd_members=3, ray_workers=2, replicas=2) as cluster:
        passed = run(options, folder, cluster, model)
    if passed:
        shutil.rmtree(folder)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


main()
