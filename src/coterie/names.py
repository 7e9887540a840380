"""How names are matched, and how enum values are spelled for people."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import cache

from google.protobuf.descriptor import EnumDescriptor

from coterie import limits

_NAME = re.compile(r"\w[\w.@-]*")
_SPELLINGS = {"MODE_PERSONAL_SHARED": "personal+shared", "MODE_SHARED_PERSONAL": "shared+personal"}


def canonical(name: str) -> str:
    """The stored form of a name: names match whatever their case or surrounding spaces."""
    return unicodedata.normalize("NFC", name.strip().lower())


def fault(name: str) -> str | None:
    """Why a canonical name cannot be used, if it cannot."""
    if not name:
        return "a name is needed"
    if len(name) > limits.NAME_CHARS:
        return f"{quoted(name)} is longer than {limits.NAME_CHARS} characters"
    if not _NAME.fullmatch(name):
        fixed = re.sub(r"[^\w.@-]+", "-", name).strip(".@-")
        example = f", as in {fixed!r}" if fixed else ""
        return f"{name!r} is not a usable name: start with a letter or digit, then use those and . _ - @{example}"
    return None


def quoted(text: str) -> str:
    """Untrusted text, made short and printable for a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a message, or nothing."""
    close = difflib.get_close_matches(word[: limits.PATH_BYTES], list(choices), n=1, cutoff=0.65)
    return f"; did you mean {close[0]!r}?" if close else ""


@cache
def words(enum: EnumDescriptor) -> dict[int, str]:
    """Each value of an enum as users type it: ROLE_EDITOR is `editor`. The zero value has no word."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {v.number: _SPELLINGS.get(v.name, v.name.removeprefix(prefix).lower()) for v in enum.values if v.number}
