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

json_option = click.option("--json", "as_json", is_flag=True, is_eager=True, help="Print only JSON.")


_TABLE_ROWS = 50


def limit_option(command: Callable[..., None]) -> Callable[..., None]:
    def or_default(ctx: click.Context, _: object, limit: int | None) -> int | None:
        return limit or (None if ctx.params["as_json"] else _TABLE_ROWS)

    text = f"[default: {_TABLE_ROWS}, or all with --json]"
    return click.option("--limit", type=click.IntRange(1, 10**9), callback=or_default, help=text)(command)


def with_default(name: str) -> type[click.Group]:
    """A group that runs one of its commands when none is named."""

    class Group(click.Group):
        def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
            named = args and (not args[0].startswith("-") or args[0] in ctx.help_option_names)
            return super().parse_args(ctx, args if named else [name, *args])

    return Group


def confirmed(question: str) -> bool:
    """False where nobody can be asked. A no ends the command."""
    return sys.stdin.isatty() and click.confirm(question, err=True, abort=True)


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
