"""The rhythm at which slow streams are read and shown. All of a host's share it, so their text travels together."""

import time

BEAT_SECONDS = 0.095


def until_next_beat() -> float:
    wait = -time.monotonic() % BEAT_SECONDS
    # Timers fire a little early.
    return wait if wait > 0.003 else wait + BEAT_SECONDS
