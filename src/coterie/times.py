"""Timestamps for messages."""

import time

from google.protobuf.timestamp_pb2 import Timestamp


def now(plus_seconds: float = 0) -> Timestamp:
    """To the microsecond, which is what the records keep."""
    seconds, micros = divmod(time.time_ns() // 1000 + int(plus_seconds * 1e6), 1_000_000)
    return Timestamp(seconds=seconds, nanos=micros * 1000)
