"""Fills a proto message from YAML nodes. The descriptor says what each value is, so a new field needs no code."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from coterie import limits
from coterie.names import canonical, did_you_mean, quoted, words
from coterie.orgfiles.nodes import Mapping, Node, Scalar, Sequence, too_many_items
from coterie.orgfiles.problems import Mistake, Report

Keys = tuple[str, ...]

# Sentences, in which `#` and `&` are more likely text than YAML.
_PROSE = ("description", "prompt")
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SEPARATORS = re.compile(r"[\s_-]+")
_WHOLE = re.compile(r"[+-]?[0-9]{1,20}(?:_[0-9]{3}){0,6}")
_PROBLEMS_PER_FILE = 20


def folded(word: str) -> str:
    """A key or an enum word without its case and separators: `Use-Tools` is `use_tools`."""
    return _SEPARATORS.sub("", word).lower()


@cache
def fields_of(message: Descriptor) -> dict[str, FieldDescriptor]:
    return {folded(each.name): each for each in message.fields}


def map_value(described: FieldDescriptor) -> FieldDescriptor | None:
    """The field that holds a map's values, if this is a map."""
    entry = described.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


@dataclass
class Source:
    """One file of settings, and the line of each key and list item in it."""

    path: str
    lines: dict[Keys, int] = field(default_factory=dict)

    def line(self, keys: Keys) -> int | None:
        """The line of the deepest of these keys that the file has."""
        keys = tuple(map(canonical, keys))
        return next((self.lines[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in self.lines), None)


class Filler:
    """Reads one file's nodes. It reports a faulty setting and goes on to the next."""

    def __init__(self, source: Source, report: Report) -> None:
        self._source = source
        self._report = report
        self._problems = 0

    def fill(self, message: Message, node: Node, keys: Keys = ()) -> None:
        known = fields_of(message.DESCRIPTOR)
        example = f"{message.DESCRIPTOR.fields[0].name}: ..."
        for name, key, value in self._pairs(node, keys, folded, example):
            try:
                if name not in known:
                    raise _unknown(key, value, keys, message)
                path = (*keys, known[name].name)
                self._source.lines[path] = key.line
                if known[name].name in _PROSE:
                    self._check_whole(value, path)
                if not _is_null(value):
                    self._set(message, known[name], value, path)
            except Mistake as mistake:
                self._fault(mistake)

    def _fault(self, mistake: Mistake) -> None:
        self._problems += 1
        if self._problems > _PROBLEMS_PER_FILE:
            raise Mistake(None, "there are more problems in this file; fix those above first")
        self._report.problem(self._source.path, mistake.message, mistake.line)

    def _pairs(
        self, node: Node, keys: Keys, fold: Callable[[str], str], example: str
    ) -> Iterator[tuple[str, Scalar, Node]]:
        if _is_null(node):
            return
        if not isinstance(node, Mapping):
            what = f"{_named(keys)} takes" if keys else "the settings must be"
            raise Mistake(node.line, f"{what} keys and values, not {_shown(node)}; write `{example}`, with the space")
        seen: dict[str, int] = {}
        for key, value in node.pairs:
            name = fold(key.text)
            if name in seen:
                self._fault(Mistake(key.line, f"{quoted(key.text)} is already set on line {seen[name]}; keep one"))
            else:
                seen[name] = key.line
                yield name, key, value

    def _set(self, message: Message, described: FieldDescriptor, node: Node, keys: Keys) -> None:
        target = getattr(message, described.name)
        if value_field := map_value(described):
            self._set_entries(target, value_field, node, keys)
        elif described.is_repeated:
            for item in _items(node, keys):
                if described.message_type:
                    self.fill(target.add(), item, keys)
                    continue
                target.append(_value(described, item, keys))
                self._source.lines.setdefault((*keys, canonical(_text(item, keys))), item.line)
        elif described.message_type:
            self.fill(target, node, keys)
        else:
            value = _value(described, node, keys)
            if value == 0 and described.type != FieldDescriptor.TYPE_BOOL and not described.has_presence:
                raise Mistake(node.line, f"{_named(keys)} cannot be 0; raise it, or leave it out for the default")
            try:
                setattr(message, described.name, value)
            except ValueError:
                raise Mistake(node.line, f"{_named(keys)} is out of range; give a number nearer to 0") from None

    def _set_entries(self, target: Any, described: FieldDescriptor, node: Node, keys: Keys) -> None:
        for name, key, value in self._pairs(node, keys, canonical, "NAME: ..."):
            path = (*keys, name)
            self._source.lines[path] = key.line
            try:
                if described.message_type:
                    self.fill(target[name], value, path)
                else:
                    target[name] = _value(described, value, path)
            except Mistake as mistake:
                self._fault(mistake)

    def _check_whole(self, node: Node, keys: Keys) -> None:
        """Keeps YAML from silently dropping a part of a sentence."""
        if not isinstance(node, Scalar):
            return
        fix = f'if it is part of the {keys[-1]}, put the whole text in "quotes"'
        if node.idle_anchor:
            raise Mistake(node.line, f"YAML reads {quoted('&' + node.idle_anchor)} as an anchor; {fix}")
        if node.comment:
            cause = f"YAML reads {quoted(node.comment.strip())} as a comment; {fix}"
            if not re.match(r"\s\s+# ", node.comment):
                raise Mistake(node.line, f"{cause}; if not, move it to its own line")
            self._report.note(self._source.path, cause, node.line)


def _is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.text in (_NULLS if node.plain else ("",))


def _named(keys: Keys) -> str:
    return quoted(".".join(keys))


def _shown(node: Node) -> str:
    if isinstance(node, Scalar):
        return quoted(node.text) if node.text else "an empty value"
    return "a list" if isinstance(node, Sequence) else "keys and values"


def _unknown(key: Scalar, value: Node, keys: Keys, message: Message) -> Mistake:
    fields = message.DESCRIPTOR.fields
    names = [each.name for each in fields if each.name != "persona"]
    owners = [
        each.name
        for each in fields
        if each.message_type and not each.is_repeated and folded(key.text) in fields_of(each.message_type)
    ]
    if owners:
        hint = f"; indent it under `{owners[0]}:`"
    elif ":" in key.text:
        hint = "; put a space after the colon"
    else:
        hint = did_you_mean(key.text.lower(), names)
    if not hint:
        hint = f"; the keys here are {', '.join(names)}"
        if keys and _is_null(value):
            hint += '. Inside { }, put text that has a comma in "quotes"'
    return Mistake(key.line, f"unknown key {quoted(key.text)}{f' in {_named(keys)}' if keys else ''}{hint}")


def _items(node: Node, keys: Keys) -> list[Node]:
    if isinstance(node, Mapping):
        raise Mistake(node.line, f"{_named(keys)} takes a list, not keys and values; write `{keys[-1]}: [a, b]`")
    if isinstance(node, Sequence):
        return [item for item in node.items if not (isinstance(item, Scalar) and item.plain and not item.text)]
    parts = re.split("[,\n]", node.text)
    if len(parts) > limits.LIST_ITEMS:
        raise too_many_items(node.line)
    return [Scalar(node.line, part.strip()) for part in parts if part.strip()]


def _text(node: Node, keys: Keys) -> str:
    if not isinstance(node, Scalar):
        fix = 'if it is text with brackets or a colon, put it in "quotes"'
        raise Mistake(node.line, f"{_named(keys)} takes a single value here, not {_shown(node)}; {fix}")
    return node.text


@cache
def _numbers(enum: EnumDescriptor) -> dict[str, int]:
    numbers = {folded(word): number for number, word in words(enum).items()}
    if "off" in numbers:
        # Tools that rewrite YAML 1.1 turn `off` into `false`.
        numbers.setdefault("false", numbers["off"])
    return numbers


def _value(described: FieldDescriptor, node: Node, keys: Keys) -> str | int | float:
    text = _text(node, keys)
    if described.type == FieldDescriptor.TYPE_STRING:
        return text
    word, hint = text.strip().lower(), ""
    if enum := described.enum_type:
        if folded(word) in _numbers(enum):
            return _numbers(enum)[folded(word)]
        wanted, hint = f"one of {', '.join(words(enum).values())}", did_you_mean(word, words(enum).values())
    elif described.type == FieldDescriptor.TYPE_BOOL:
        if word in _BOOLEANS:
            return _BOOLEANS[word]
        wanted = "true or false"
    elif described.type in (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FLOAT):
        if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", word):
            return float(word)
        wanted = "a number, such as 1.5"
    else:
        if _WHOLE.fullmatch(word):
            return int(word)
        wanted = "a whole number in digits only"
    raise Mistake(node.line, f"{_named(keys)} takes {wanted}, not {_shown(node)}{hint}")
