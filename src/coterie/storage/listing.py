"""Pages of stored messages, the newest first."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message
from sqlalchemy import ColumnElement, Connection, Table, select, tuple_

from coterie.errors import invalid
from coterie.storage.database import Database

M = TypeVar("M", bound=Message)
Condition = ColumnElement[bool]


async def newest(
    database: Database, table: Table, kind: type[M], after: str, limit: int, *alternatives: Iterable[Condition]
) -> list[tuple[str, M]]:
    """(page token, message) for the rows that meet all the conditions of any alternative.

    Each alternative is a query of its own, so that each can use its index. The table has `id`, `created_at` and `data`.
    """
    order = (table.c.created_at, table.c.id)
    query = select(*order, table.c.data).order_by(*(column.desc() for column in order)).limit(limit)
    if after:
        time, _, last = after.partition("/")
        if not (time.isascii() and time.isdecimal() and len(time) < 19 and last.isprintable()):
            raise invalid("the page token is not one that this list gave")
        query = query.where(tuple_(*order) < (int(time), last))

    def read(connection: Connection) -> dict[tuple[int, str], bytes]:
        return {(at, i): data for where in alternatives for at, i, data in connection.execute(query.where(*where))}

    rows = sorted((await database.read(read)).items(), reverse=True)[:limit]
    return [(f"{at}/{row_id}", kind.FromString(data)) for (at, row_id), data in rows]
