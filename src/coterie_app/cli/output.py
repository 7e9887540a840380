"""What client commands print: JSON for programs, and text that is safe for a terminal."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import click
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from coterie import limits
from coterie.errors import invalid
from coterie.names import words

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


class _Page(Protocol):
    next_page_token: str


P = TypeVar("P", bound=_Page)


def pages(call: Callable[[Any], P], request: Any) -> Iterator[P]:
    request.page_size = request.page_size or limits.MAX_PAGE
    while True:
        yield (page := call(request))
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def printable(text: str) -> str:
    """Text from a model or a person must not move the cursor or retitle the window."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str, most: int = 80) -> str:
    line = " ".join(text[: most * 4].split())
    return printable(line if len(line) <= most else line[: most - 3] + "...")


def read_text(data: bytes, source: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f"{source} is not UTF-8 text; save it as UTF-8") from None


def _plain_value(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        return words(field.enum_type).get(value)
    if field.message_type:
        return value.ToJsonString() if field.message_type.name == "Timestamp" else plain(value)
    return value


def plain(message: Message) -> dict[str, Any]:
    """Every field, with snake_case keys, enums as users type them, and null for what is unset."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        assert isinstance(field, FieldDescriptor)
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            assert field.message_type is not None
            item = field.message_type.fields_by_name["value"]
            result[field.name] = {key: _plain_value(item, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            result[field.name] = [_plain_value(field, item) for item in value]
        else:
            unset = field.has_presence and not message.HasField(field.name)
            result[field.name] = None if unset else _plain_value(field, value)
    return result


def show(as_json: bool, data: object, text: str) -> None:
    if as_json or text:
        print(json.dumps(data, indent=2) if as_json else printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _cell(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    return one_line(str(value), 60)


def show_table(as_json: bool, rows: Iterable[dict[str, Any]], columns: Sequence[str], if_empty: str) -> None:
    rows = list(rows)
    if as_json:
        return print(json.dumps(rows, indent=2))
    if not rows:
        return note(if_empty)
    lines = [[column.upper() for column in columns], *([_cell(row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
