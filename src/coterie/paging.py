"""Paged lists. A page token is the sort key of the last item sent."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from google.protobuf.message import Message

from coterie import limits
from coterie.errors import invalid

M = TypeVar("M", bound=Message)

# Keeps a page of large items below gRPC's default message limit, where one item allows it.
_PAGE_BYTES = 2 * limits.MB


def page_size(asked: int) -> int:
    if asked < 0:
        raise invalid("page_size cannot be negative")
    return min(asked or limits.DEFAULT_PAGE, limits.MAX_PAGE)


def page(items: Iterable[tuple[str, M]], asked: int) -> tuple[list[M], str]:
    """The first page of (token, item) pairs, and the token of the next page if there is one."""
    most = page_size(asked)
    taken: list[M] = []
    size, last = 0, ""
    for token, item in items:
        size += item.ByteSize()
        if len(taken) == most or (taken and size > _PAGE_BYTES):
            return taken, last
        taken.append(item)
        last = token
    return taken, ""


def names_after(names: Iterable[str], token: str) -> list[str]:
    return sorted(name for name in names if name > token)


def number(token: str) -> int:
    """A token that counts."""
    if token and not (token.isascii() and token.isdecimal() and len(token) < 10):
        raise invalid("the page token is not one that this list gave")
    return int(token or 0)


async def filtered(
    fetch: Callable[[str, int], Awaitable[list[tuple[str, M]]]], keep: Callable[[M], bool], after: str, size: int
) -> list[tuple[str, M]]:
    """Fetches (after, limit) until more than a page has passed `keep`, or nothing is left."""
    kept: list[tuple[str, M]] = []
    while True:
        rows = await fetch(after, 2 * size)
        kept += (row for row in rows if keep(row[1]))
        if len(kept) > size or len(rows) < 2 * size:
            return kept
        after = rows[-1][0]
