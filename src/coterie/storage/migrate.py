"""Brings the records to this version's format."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select, text

from coterie.errors import Code, CoterieError

_LOCK = 0x636F7465726965  # "coterie"


def migrate(connection: Connection) -> None:
    """Call it in a write transaction. Replicas that start together take turns."""
    if connection.dialect.name == "postgresql":
        for setting in ("lock_timeout", "statement_timeout", "idle_in_transaction_session_timeout"):
            connection.execute(text(f"SET LOCAL {setting} = '10min'"))
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}:
        raise CoterieError(
            Code.FAILED_PRECONDITION, f"the records have format {current}, from a newer Coterie; upgrade to open them"
        )
    command.upgrade(config, "head")
