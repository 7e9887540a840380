"""Paged lists. A page token is the sort key of the last item sent."""

from collections.abc import Iterable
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
