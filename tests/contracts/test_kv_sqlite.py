import sqlite3
import subprocess
import sys
from contextlib import closing as closed_after

from coterie.errors import Code
from coterie.storage import kv_sqlite
from coterie.storage.kv import Changes, Item
from coterie.storage.kv_sqlite import SqliteStore
from tests.contracts.waiting import refusal, soon

CRASH = """
import asyncio, os, pathlib, sys
from coterie.storage.kv_sqlite import SqliteStore

async def main():
    store = await SqliteStore.open(pathlib.Path(sys.argv[1]))
    lease = await store.grant(600)
    kept = await store.swap({}, {"kept": b"1", "deleted": b"1"})
    await store.swap({}, {"leased": b"1"}, lease=lease)
    print(lease, kept, await store.swap({}, {"deleted": None}), flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


async def test_a_crash_keeps_writes_and_revisions_but_ends_leases(tmp_path, closing):
    crashed = subprocess.run([sys.executable, "-c", CRASH, tmp_path / "db"], stdout=subprocess.PIPE)
    lease, kept, last = map(int, crashed.stdout.split())
    store = await closing(SqliteStore.open(tmp_path / "db"))
    assert await store.range("") == [Item("kept", b"1", kept)]
    assert not await store.renew(lease)
    assert await store.swap({}, {"new": b""}) > last


async def test_the_file_has_one_owner_at_a_time(tmp_path, closing):
    first = await SqliteStore.open(tmp_path / "db")
    assert "in use" in await refusal(SqliteStore.open(tmp_path / "db"), Code.FAILED_PRECONDITION)
    await first.swap({}, {"a": b""})
    await first.close()
    second = await closing(SqliteStore.open(tmp_path / "db"))
    assert await second.get("a")


async def test_its_files_are_private(sqlite_store, tmp_path):
    await sqlite_store.swap({}, {"a": b""})
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


async def test_a_newer_format_or_another_kind_of_file_is_refused_untouched(tmp_path):
    newer, other = tmp_path / "newer", tmp_path / "other"
    with closed_after(sqlite3.connect(newer)) as db:
        db.execute(f"PRAGMA user_version = {kv_sqlite.FORMAT + 1}")
    other.write_text("some notes\n" * 100)
    before = newer.read_bytes(), other.read_bytes()
    assert "newer Coterie" in await refusal(SqliteStore.open(newer), Code.FAILED_PRECONDITION)
    assert "not a database" in await refusal(SqliteStore.open(other), Code.UNAVAILABLE)
    assert (newer.read_bytes(), other.read_bytes()) == before


async def test_a_full_disk_refuses_the_whole_swap(sqlite_store):
    store = sqlite_store
    watch = store.watch("")
    await anext(watch)
    await store._run(lambda: store._file._db.execute("PRAGMA max_page_count = 20").fetchall())
    assert "full" in await refusal(store.swap({}, {"small": b"", "big": bytes(500_000)}), Code.UNAVAILABLE)
    revision = await store.swap({"small": 0}, {"later": b""})
    assert await soon(anext(watch)) == Changes({"later": b""}, revision)


async def test_a_watcher_that_falls_behind_gets_a_snapshot(sqlite_store, monkeypatch):
    monkeypatch.setattr(kv_sqlite, "WATCH_BACKLOG", 4)
    watch = sqlite_store.watch("")
    await anext(watch)
    for n in range(10):
        revision = await sqlite_store.swap({}, {"a": bytes([n])})
    assert await soon(anext(watch)) == Changes({"a": bytes([9])}, revision, snapshot=True)
