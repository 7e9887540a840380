"""The records, on SQLite and on PostgreSQL."""

import asyncio
import subprocess
import sys
from functools import partial

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from coterie import ids
from coterie.errors import CoterieError
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.internal.v1.journal_pb2 import Accepted, Notice, SessionHeader, Started
from coterie.storage.database import Database
from coterie.storage.files import WorkspaceFiles
from coterie.storage.migrate import migrate
from coterie.storage.schema import metadata
from coterie.v1.files_pb2 import File
from coterie.v1.runs_pb2 import Run, Session
from coterie_runner.records import Records, Standing, StoredSession
from coterie_runner.session import LiveSession
from coterie_runner.state import SessionState


@pytest.fixture
async def database(database_url):
    database = Database(database_url)
    await database.write(migrate)
    yield database
    await database.close()


def begun(host, run=None):
    run = run or ids.run_id("", ids.fresh())
    header = SessionHeader(session=Session(id=ids.session_of(run), agent="a", title="\0"), user_id="u")
    stored = StoredSession(header, False, 1, Standing(host, True, False, 0, 1))
    session = LiveSession(stored, SessionState(), lambda _: None)
    session.record(run, accepted=Accepted(run=Run(id=run, agent="a", input="nul \0 and ✓")))
    session.record(run, started=Started())
    return session, run


async def test_the_migrations_give_the_schema(database):
    assert await database.read(lambda c: compare_metadata(MigrationContext.configure(c), metadata)) == []


async def test_records_of_a_newer_format_are_refused(database):
    await database.write(lambda c: c.execute(text("UPDATE alembic_version SET version_num = '999'")))
    with pytest.raises(CoterieError, match="newer Coterie"):
        await database.write(migrate)


def test_replicas_can_migrate_together(postgres):
    script = """
import asyncio, sys
from coterie.storage.database import Database
from coterie.storage.migrate import migrate
print(flush=True)
input()
asyncio.run(Database(sys.argv[1]).write(migrate))
"""
    command = [sys.executable, "-c", script, postgres.create_database()]
    replicas = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(3)]
    for replica in replicas:
        replica.stdout.readline()
    for replica in replicas:
        replica.stdin.write(b"\n")
    assert [replica.communicate(timeout=60) and replica.returncode for replica in replicas] == [0, 0, 0]


async def test_a_host_that_lost_its_session_can_write_nothing_and_its_neighbours_still_can(database):
    records = Records(database)
    (lost, run), (other, _) = begun("old"), begun("old")
    await records.commit("old", [lost.take_pending()])
    await records.release(["old"])
    (orphan,) = await records.orphans()
    assert orphan.strikes == 1

    for owner in (None, "new", "old"):
        if owner:
            assert await records.claim(lost.id, (await records.session(lost.id)).epoch, owner)
        lost.record(run, notice=Notice(text="stale"))
        assert await records.commit("old", [lost.take_pending(), other.take_pending()]) == {lost.id}
        await records.release(["new"])
    assert len(await records.entries_of(await records.run(run))) == 2


async def test_one_of_many_claims_wins(database):
    records = Records(database)
    session, _ = begun("old")
    await records.commit("old", [session.take_pending()])
    assert await records.claim(session.id, 1, "early") is None
    await records.release(["old"])
    claims = await asyncio.gather(*(records.claim(session.id, 2, f"host{n}") for n in range(8)))
    ((_, journal),) = filter(None, claims)
    assert journal[0].accepted.run.input == "nul \0 and ✓"


async def test_a_commit_can_be_repeated_but_a_session_is_made_once(database):
    records = Records(database)
    session, run = begun("one")
    append = session.take_pending()
    assert await records.commit("one", [append]) == await records.commit("one", [append]) == set()
    assert await records.commit("two", [begun("two", run)[0].take_pending()]) == {session.id}
    assert len(await records.entries_of(await records.run(run))) == 2


async def test_a_forestalled_child_cannot_start(database):
    records = Records(database)
    session, run = begun("one")
    await records.forestall(session.id)
    assert await records.commit("one", [session.take_pending()]) == {session.id}
    assert await records.run(run) is None


async def test_files_are_listed_in_byte_order_and_by_literal_prefix(database):
    files = WorkspaceFiles(database)
    inside = ["workspace/a_%/B", "workspace/a_%/a", "workspace/a_%/z/y", "workspace/a_%/é"]
    for path in (*inside, "workspace/ab%/x", "workspace/a_%0", "workspace/A_%/x"):
        await database.write(
            partial(files.edit, owner="agent", edits=[FileEdit(new=File(path=path, digest="d"))], author="ana")
        )
    assert [file.path for file in await files.below("agent", "workspace/a_%", "", 10)] == inside
    assert [file.path for file in await files.below("agent", "workspace/a_%", inside[0], 2)] == inside[1:3]


@pytest.mark.timeout(30)
async def test_a_client_that_stalls_in_a_pipeline_loses_its_locks(postgres):
    url = postgres.create_database()
    database = Database(url)
    await database.write(migrate)
    with psycopg.connect(url, application_name="coterie", autocommit=True) as stalled:
        raw = stalled.pgconn
        raw.enter_pipeline_mode()
        raw.send_query_params(b"SELECT pg_advisory_xact_lock(1)", None)
        raw.send_flush_request()
        raw.flush()
        assert raw.get_result().ntuples == 1

        while not await database.write(lambda c: c.scalar(text("SELECT pg_try_advisory_xact_lock(1)"))):
            await database.end_stalled_transactions()
            await asyncio.sleep(0.2)
        stalled.close()
    await database.close()
