"""Exact unified diffs, at a cost that stays in step with the size of the files."""

import asyncio
import difflib
import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile

from coterie import limits
from coterie.internal.v1.changes_pb2 import FileEdit
from coterie.storage.blobs import Blobs
from coterie.v1.files_pb2 import File

# Matching lines is quadratic. A changed stretch with more pairs than this is shown as removed and added whole.
_PAIRS = 4_000_000


def _lines(text: str) -> list[str]:
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last + "\n\\ No newline at end of file\n"] if last else [])


def _span(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


def _shared(old: list[str], new: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(operator.eq, old, new)))


def unified(before: str, after: str) -> Iterator[str]:
    old, new = _lines(before), _lines(after)
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    matcher = difflib.SequenceMatcher(None, old[head:old_end], new[head:new_end])
    if (old_end - head) * (new_end - head) > _PAIRS:
        middle = [("replace", head, old_end, head, new_end)]
    else:
        middle = [(tag, a + head, b + head, c + head, d + head) for tag, a, b, c, d in matcher.get_opcodes()]
    ends = [("equal", 0, head, 0, head)], [("equal", old_end, len(old), new_end, len(new))]
    matcher.opcodes = [*ends[0], *middle, *ends[1]]  # type: ignore[attr-defined]
    for group in matcher.get_grouped_opcodes() if middle else ():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n"
        for tag, a, b, c, d in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[a:b])
            yield from ("+" + line for line in (new[c:d] if tag != "equal" else ()))


async def _text(blobs: Blobs, file: File) -> str | None:
    if file.size > limits.EDITABLE_BYTES:
        return None
    try:
        content = await blobs.window(file, 0, file.size)
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


async def diff_of(blobs: Blobs, edits: Sequence[FileEdit]) -> str:
    parts = []
    for edit in edits:
        base, new = edit.base, edit.new
        parts.append(f"--- {f'a/{new.path}' if base.digest else '/dev/null'}\n")
        parts.append(f"+++ {f'b/{new.path}' if new.digest else '/dev/null'}\n")
        before, after = await _text(blobs, base), await _text(blobs, new)
        if before is None or after is None:
            sides = (f"{limits.size(f.size)}, SHA-256 {f.digest[:12]}" if f.digest else "nothing" for f in (base, new))
            parts.append("Not shown as text. Before: {}. After: {}.\n".format(*sides))
        else:
            if new.path.startswith("memory/"):
                before, after = before and before + "\n", after and after + "\n"
            parts.append(await asyncio.to_thread("".join, unified(before, after)))
    return "".join(parts)
