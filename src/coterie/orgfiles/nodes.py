"""YAML as a bounded tree of text with line numbers. What a scalar means is left to the field that takes it."""

import json
import re
from dataclasses import dataclass, field

import yaml

from coterie import limits
from coterie.names import quoted
from coterie.orgfiles.problems import Mistake

OPENING_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_CURLY = re.compile("[\u201c\u201d\u201e]([^\u201c\u201d]*)[\u201c\u201d]|[\u2018\u2019]([^\u2018]*)\u2019")
_YAML_BREAK = re.compile("[\n\x85\u2028\u2029]")
_NO_SPACE = re.compile(r" *[\w-]+:\S")
_BARE_DESCRIPTION = re.compile(r"""(description *:[ \t]+)([^\s"'|>#].*)""", re.IGNORECASE)
# What a node counts for, beside its text, when an alias repeats it.
_NODE_WEIGHT = 16
# Real settings are wordier than this. Counting nodes refuses a file of millions of tiny ones without parsing them all.
_BYTES_PER_NODE = 8


@dataclass(slots=True)
class Scalar:
    line: int
    text: str
    plain: bool = True
    # What YAML took out of the line, which may have been meant as text: a comment, or an anchor that nothing uses.
    comment: str = ""
    idle_anchor: str | None = None


@dataclass(slots=True)
class Sequence:
    line: int
    items: list["Node"] = field(default_factory=list)


@dataclass(slots=True)
class Mapping:
    line: int
    pairs: list[tuple[Scalar, "Node"]] = field(default_factory=list)


Node = Scalar | Sequence | Mapping


def compose(text: str, first_line: int, max_bytes: int) -> Node | None:
    """The one document in `text`, which starts at `first_line` of its file. Aliases may add up to `max_bytes`."""
    # Text pasted from a web page has no-break spaces, which YAML does not take for spaces.
    text = text.replace("\xa0", " ")
    composer = _Composer(text, first_line, max_bytes)
    try:
        return composer.document()
    except yaml.reader.ReaderError as error:
        line = first_line + text.encode().count(b"\n", 0, error.position)
        raise Mistake(line, "this line has a control character; remove it, and save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        mended = _description_quoted(composer.lines, error)
        if mended is None:
            raise _explained(error, composer.lines, first_line) from None
    return compose(mended, first_line, max_bytes)


def _description_quoted(lines: list[str], error: yaml.MarkedYAMLError) -> str | None:
    """Mends `description: Plans: then acts`, which is not YAML but can mean only one thing."""
    index = error.problem_mark.line if error.problem_mark else len(lines)
    found = [i for i, line in enumerate(lines) if line[:11].lower() == "description"]
    match = _BARE_DESCRIPTION.fullmatch(lines[index]) if found == [index] else None
    if not match or re.search(r"\s#", match[2]) or "".join(lines[index + 1 : index + 2]).startswith(" "):
        return None
    line = match[1] + json.dumps(_uncurled(match[2].strip()), ensure_ascii=False)
    return "\n".join([*lines[:index], line, *lines[index + 1 :]])


def _explained(error: yaml.MarkedYAMLError, lines: list[str], first_line: int) -> Mistake:
    problem, context = error.problem or "", error.context or ""
    # The parser notices that something is unfinished only on a later line.
    unfinished = any(word in context for word in ("flow", "quoted", "simple key"))
    mark = (error.context_mark if unfinished else None) or error.problem_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in problem:
        return _too_deep(first_line + index)
    # `key:value` is text to YAML, which runs on until the next line's colon.
    if "mapping values" in problem and index and _NO_SPACE.match(lines[index - 1]):
        index -= 1
    if re.match(r" *-?\t", lines[index]):
        fix = "indent with spaces, not tabs"
    elif lines[index].startswith("```"):
        fix = "remove the lines of ``` around the settings"
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "put text that has a backslash in 'single quotes'"
    elif "simple key" in context or _NO_SPACE.match(lines[index]):
        fix = "write `key: value`, with a space after the colon"
    elif unfinished:
        fix = "close the bracket or quote that opens here, and put text that has any of , : [ ] { } in quotes"
    else:
        fix = "check the indentation and the line above, and put text with ': ' or a leading symbol in \"quotes\""
    return Mistake(first_line + index, f"not valid YAML ({problem}); {fix}")


def _uncurled(text: str) -> str:
    """Word processors curl the quotes that were typed around a value."""
    match = _CURLY.fullmatch(text)
    return (match[1] or match[2] or "") if match else text


class _Composer:
    """Builds nodes from the parser's events, since the C composer recurses without a bound."""

    def __init__(self, text: str, first_line: int, max_bytes: int) -> None:
        self.lines = _YAML_BREAK.split(text)
        self._events = yaml.parse(text, yaml.CBaseLoader)
        self._first_line = first_line
        self._max_bytes = max_bytes
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._weight = 0
        self._repeated = 0
        self._nodes = 0

    def document(self) -> Node | None:
        root = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 1)
                if isinstance(node, Scalar) and not node.text:
                    continue
                if root is not None:
                    raise Mistake(node.line, "a second YAML document starts here; remove the `---` above it")
                root = node
        return root

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = self._first_line + event.start_mark.line
        self._nodes += 1
        if self._nodes > (most := self._max_bytes // _BYTES_PER_NODE):
            raise Mistake(line, f"the file has more than {most:,} keys and values; shorten it")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", line)
        if depth > limits.YAML_DEPTH:
            raise _too_deep(line)
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith("tag:yaml.org,2002:"):
            raise Mistake(line, f'YAML reads {quoted(tag)} as a tag; put text that starts with ! in "quotes"')
        before = self._weight
        self._weight += _NODE_WEIGHT
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._sequence(line, depth)
        else:
            node = self._mapping(line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - before
        return node

    def _alias(self, anchor: str, line: int) -> Node:
        if anchor not in self._anchors:
            raise Mistake(
                line, f'YAML reads {quoted("*" + anchor)} as an alias; put text that starts with * in "quotes"'
            )
        node, weight = self._anchors[anchor]
        self._weight += weight
        self._repeated += weight
        if self._repeated > self._max_bytes:
            raise Mistake(line, f"aliases expand to more than {limits.size(self._max_bytes)}; use fewer")
        if isinstance(node, Scalar):
            node.idle_anchor = None
        return node

    def _scalar(self, event: yaml.ScalarEvent, line: int) -> Scalar:
        self._weight += len(event.value)
        if event.style:
            return Scalar(line, event.value, plain=False)
        end = event.end_mark
        assert end
        rest = self.lines[end.line][end.column : end.column + 80] if end.line < len(self.lines) else ""
        comment = rest if rest.lstrip().startswith("#") else ""
        return Scalar(line, _uncurled(event.value), True, comment, event.anchor)

    def _sequence(self, line: int, depth: int) -> Sequence:
        node = Sequence(line)
        while isinstance(event := next(self._events), yaml.NodeEvent):
            if len(node.items) == limits.LIST_ITEMS:
                raise too_many_items(line)
            node.items.append(self._node(event, depth + 1))
        return node

    def _mapping(self, line: int, depth: int) -> Mapping:
        node = Mapping(line)
        merged: list[Node] = []
        while isinstance(event := next(self._events), yaml.NodeEvent):
            key, value = self._node(event, depth + 1), self._node(next(self._events), depth + 1)
            if not isinstance(key, Scalar):
                raise Mistake(key.line, 'a key must be a word; put text that starts with { or [ in "quotes"')
            if key.plain and key.text == "<<":
                merged += value.items if isinstance(value, Sequence) else [value]
            else:
                node.pairs.append((key, value))
        taken = {key.text for key, _ in node.pairs}
        for base in merged:
            if not isinstance(base, Mapping):
                raise Mistake(base.line, "`<<` takes keys and values, or an alias of them")
            node.pairs += [pair for pair in base.pairs if pair[0].text not in taken]
            taken.update(key.text for key, _ in base.pairs)
        return node


def _too_deep(line: int) -> Mistake:
    return Mistake(line, f"this is nested more than {limits.YAML_DEPTH} levels deep; no setting needs that")


def too_many_items(line: int) -> Mistake:
    return Mistake(line, f"this list has more than {limits.LIST_ITEMS:,} items; shorten it")
