"""Reads AGENT.md and org.yaml."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from coterie import limits, specs
from coterie.names import canonical, quoted
from coterie.orgfiles.layout import open_file
from coterie.orgfiles.nodes import compose
from coterie.orgfiles.problems import Mistake, Report
from coterie.orgfiles.settings import Filler, Source, fields_of, folded
from coterie.v1.agents_pb2 import AgentSpec
from coterie.v1.organization_pb2 import OrgSpec

_FENCE = r"---[^\S\n]*(?:# .*)?(?:\n|\Z)"
_OPENING = re.compile(rf"[\s\ufeff\u200b]*{_FENCE}")
_CLOSING = re.compile(rf"^{_FENCE}", re.MULTILINE)
_FENCE_LIKE = re.compile("[-+\u2013\u2014]{2,}|[\u2013\u2014]|```(?:ya?ml)?")
_SETTING = re.compile(r"([\w-]+) ?[:=]")
_SAVE_AS_UTF8 = "this is not UTF-8 text; save the file again with the encoding UTF-8"


def read_org(source: Source, report: Report) -> OrgSpec:
    org = OrgSpec()
    with _reporting(source, report):
        if node := compose(_text(source.path, limits.ORG_FILE_BYTES), 1, limits.ORG_FILE_BYTES):
            Filler(source, report).fill(org, node)
    return org


def read_agent(name: str, source: Source, report: Report) -> AgentSpec:
    spec = AgentSpec()
    with _reporting(source, report):
        text = _text(source.path, limits.AGENT_FILE_BYTES)
        if not text.strip():
            report.note(source.path, "the file is empty, so the agent has no persona and the default settings")
        start, end, body = _split(text)
        if node := compose(text[start:end], _line(text, start), limits.AGENT_FILE_BYTES):
            Filler(source, report).fill(spec, node)
        if line := source.line(("persona",)):
            report.problem(source.path, "'persona' is not a key; write the persona below the closing `---`", line)
        if canonical(spec.name) not in ("", name):
            cause = f"the name {quoted(spec.name)} differs from the folder's, {quoted(name)}"
            report.problem(source.path, f"{cause}; remove this line or rename the folder", source.line(("name",)))
        if not source.line(("tools",)):
            spec.tools.extend(specs.DEFAULT_TOOLS)
        spec.persona = text[body:].strip()
        source.lines["persona",] = _line(text, len(text) - len(text[body:].lstrip()))
        if len(spec.persona.encode()) > limits.PERSONA_BYTES:
            cause = f"the persona is larger than {limits.size(limits.PERSONA_BYTES)}"
            raise Mistake(source.line(("persona",)), f"{cause}; move reference text to knowledge/")
    spec.name = name
    return spec


@contextmanager
def _reporting(source: Source, report: Report) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        report.problem(source.path, mistake.message, mistake.line)
    except OSError as error:
        report.unreadable(source.path, error)


def _text(path: str, max_bytes: int) -> str:
    with open_file(path) as file:
        if file.seek(0, 2) > max_bytes:
            raise Mistake(None, f"the file is larger than {limits.size(max_bytes)}; shorten it")
        file.seek(0)
        data = file.read().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Mistake(error.object.count(b"\n", 0, error.start) + 1, _SAVE_AS_UTF8) from None


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _split(text: str) -> tuple[int, int, int]:
    """Where the front matter starts and ends, and where the persona starts."""
    opening = _OPENING.match(text)
    if not opening:
        _check_only_persona(text)
        return 0, 0, 0
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        fix = "add a line with only `---`, not indented, between the settings and the persona"
        raise Mistake(_line(text, text.index("---")), f"the settings that start here never end; {fix}")
    return opening.end(), closing.start(), closing.end()


def _check_only_persona(text: str) -> None:
    """Settings that were taken for a persona would silently have no effect, `visibility: restricted` among them."""
    if "\0" in text:
        raise Mistake(_line(text, text.index("\0")), _SAVE_AS_UTF8)
    previous = ""
    for number, raw in enumerate(text.split("\n", 40)[:40], 1):
        line = raw.strip()
        match = _SETTING.match(line)
        if match and folded(match[1]) in fields_of(AgentSpec.DESCRIPTOR):
            opens_file = not previous and (match[1].islower() or _CLOSING.search(text))
            if opens_file or _FENCE_LIKE.fullmatch(previous):
                fix = "settings go at the very top, between two lines of `---` (leave those empty if this is persona)"
                raise Mistake(number, f"{quoted(match[1])} looks like a setting outside the front matter; {fix}")
        if not line.startswith("#") or previous:
            previous = line or previous
