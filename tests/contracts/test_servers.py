"""The real servers that the other tests stand on."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import psycopg
import pytest

from scripts.servers import Postgres, Process, free_port, programs

OWNER = """
import pathlib, sys, time
from scripts.servers import Process

daemonizing = ["sh", "-c", "(setsid sleep 600 &); exec sleep 600"]
process = Process(daemonizing, pathlib.Path(sys.argv[1]), ready=lambda: len(process.pids()) > 1)
process.start()
time.sleep(0.1)
process.freeze()
print(*process.pids(), flush=True)
time.sleep(600)
"""


def test_nothing_outlives_a_killed_owner(tmp_path):
    command = [sys.executable, "-c", OWNER, tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as owner:
        started = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        owner.kill()
    gone, alive = psutil.wait_procs(started, timeout=20)
    assert len(gone) > 1
    assert not alive


def test_a_process_outlives_the_thread_that_started_it(tmp_path):
    process = Process(["sleep", "600"], tmp_path / "log")
    with ThreadPoolExecutor() as threads:
        threads.submit(process.start).result()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    process.stop()
    assert process.wait() == 128 + process.stop_signal


def test_a_failed_start_shows_the_log(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)exited.*no such flag"):
        Process(["sh", "-c", "echo no such flag"], tmp_path / "log", ready=lambda: False).start()


def test_a_port_is_reserved_but_free_to_listen_on():
    first = free_port(2)
    for port in (first, first + 1):
        socket.create_server(("127.0.0.1", port)).close()
        with socket.socket(type=socket.SOCK_DGRAM) as rival, pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", port))


def test_a_program_that_cannot_be_fetched_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(programs, "STORE", tmp_path)
    monkeypatch.setitem(programs.PACKAGES, "rare", ("rare-server", "rare"))
    with pytest.raises(programs.MissingProgram, match="rare-server"):
        programs.find("rare")


def test_postgres_checks_clients_and_keeps_its_data(tmp_path, tls):
    with Postgres(tmp_path, tls=tls, password="p@ss word") as server:
        url = server.create_database()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
        for wrong in ({"password": "wrong"}, {"sslmode": "disable"}, {"sslcert": "missing.pem"}):
            with pytest.raises(psycopg.OperationalError):
                psycopg.connect(url, **wrong)
        server.restart()
        server.stop()
        server.start()
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT * FROM kept").fetchall() == [(7,)]
