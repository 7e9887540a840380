"""Turns the bytes of an answer into a reply: the part that is the same in both wire formats. No I/O."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, ClassVar

import msgspec

from coterie import limits, vendors
from coterie.internal.v1.journal_pb2 import STOP_LENGTH, STOP_UNKNOWN, Part, Reply, Stop
from coterie.v1.runs_pb2 import Usage
from coterie_runner.providers import faults
from coterie_runner.providers.interface import Fault, ModelError

# Room for a whole answer in one frame, with JSON's escapes.
_LINE_BYTES = 2 * limits.ANSWER_BYTES
_SPLIT_FRAME_BYTES = 64 * limits.KB
_FIRST_HALF = re.compile(rb'\\ud[89ab][0-9a-f]{2}(?=")', re.IGNORECASE)
_SECOND_HALF = re.compile(rb'(?<=")\\ud[c-f][0-9a-f]{2}', re.IGNORECASE)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# What a call or a block counts for besides its content, so that endless empty ones reach the limit too.
PART_BYTES = 64

Count = Annotated[int, msgspec.Meta(ge=-(2**40), le=2**40)]


class Decoder(ABC):
    """Reads one answer of server-sent events. A subclass knows what the frames of one wire format mean."""

    stops: ClassVar[Mapping[str, Stop.ValueType]]

    def __init__(self) -> None:
        self.reason = ""
        """Why the model stopped, in the vendor's words. The answer is whole once this is set."""
        self.ended = False
        """The end marker has come."""
        self.frames = 0
        self.usage: Usage | None = None
        self._fresh: list[str] = []
        self._texts: list[str] = []
        self._size = 0
        self._line = bytearray()
        self._split_frame = b""
        self._first_half = b""
        self._preamble = bytearray()

    @abstractmethod
    def _frame(self, data: bytes) -> None:
        """Takes one frame or one unstreamed answer. Puts text in `_fresh`, and counts all else in `_size`."""

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def feed(self, data: bytes) -> str:
        """Takes the next bytes, cut anywhere. Returns the text that they complete."""
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
        if end:
            lines = (bytes(self._line) + data[:end]).splitlines()
            self._line[:] = data[end:]
            self._read(lines)
        else:
            self._line += data
        if not self.frames:
            self._preamble += data
        if len(self._line) > _LINE_BYTES or len(self._preamble) > _LINE_BYTES:
            raise _too_long()
        return self._take_text()

    def finish(self) -> str:
        """Like `feed`, for the end of the body."""
        # A frame that is cut short stays unread, and the missing stop reason then tells of it.
        self._read([bytes(self._line)])
        body = b"" if self.frames else bytes(self._preamble).strip()
        if body.startswith((b"{", b"[")):  # The server does not stream.
            try:
                self._frame(body)
            except _UNREADABLE:
                raise _not_an_answer(body) from None
            if not self.reason:
                raise _not_an_answer(body)
        elif body.startswith(b"<"):
            raise _not_an_answer(body)
        return self._take_text()

    def reply(self) -> Reply:
        if not self.reason:
            raise ModelError(Fault.TRANSIENT, "the stream ended before the answer was finished")
        stop = self.stops.get(self.reason.lower(), STOP_UNKNOWN)
        parts = self._parts()
        # A call that the output limit cut off before its arguments must not pass for one that has none.
        for part in parts[:-1] if stop == STOP_LENGTH else parts:
            if part.HasField("call") and not part.call.arguments.strip():
                part.call.arguments = "{}"
        if self.usage and any(count < 0 for _, count in self.usage.ListFields()):  # Some servers say -1 for unknown.
            self.usage = None
        return Reply(parts=parts, stop=stop, stop_detail=self.reason, usage=self.usage)

    def _read(self, lines: list[bytes]) -> None:
        for line in filter(None, lines):
            field, _, data = line.partition(b":")
            if self.ended:
                return
            if field == b"data" or field == b"\xef\xbb\xbfdata":
                try:
                    self._frame(self._split_frame + data)
                    self._split_frame = b""
                    self.frames += 1
                except _UNREADABLE as error:
                    self._odd_frame((self._split_frame + data).strip(), error)
            elif field == b"error":  # llama.cpp
                raise faults.reported(data)

    def _odd_frame(self, data: bytes, error: Exception) -> None:
        if data == b"[DONE]":
            self.ended = True
            self.frames += 1
        elif not data.startswith(b"{"):  # A keep-alive.
            pass
        elif (mended := self._join_surrogates(data)) != data:
            self._read([b"data:" + mended])
        elif "truncated" in str(error) and len(data) < _SPLIT_FRAME_BYTES:  # It may go on in the next line.
            self._split_frame = data
        elif not self.reason:
            raise ModelError(Fault.TRANSIENT, f"the stream has a frame that cannot be read: {error}")

    def _join_surrogates(self, data: bytes) -> bytes:
        """Servers whose strings are UTF-16 may end a delta in the middle of a character."""
        first_half, self._first_half = self._first_half, b""
        data = _SECOND_HALF.sub(lambda half: first_half + half[0] if first_half else rb"\ufffd", data, 1)
        if half := _FIRST_HALF.search(data):
            self._first_half, data = half[0], data[: half.start()] + data[half.end() :]
        return data

    def _take_text(self) -> str:
        text = "".join(self._fresh)
        self._fresh.clear()
        if text:
            self._texts.append(text)
            self._size += len(text.encode())
        if self._size > limits.ANSWER_BYTES:
            raise _too_long()
        return text


def _too_long() -> ModelError:
    return ModelError(Fault.PERMANENT, f"the answer is over the limit of {limits.size(limits.ANSWER_BYTES)}")


def _not_an_answer(body: bytes) -> ModelError:
    found = vendors.complaint(body.decode(errors="replace"))
    return ModelError(Fault.PERMANENT, f"check the provider's kind and base URL: in place of an answer came {found}")
