"""The unprivileged user that stands in for root, which PostgreSQL refuses to run as."""

import os
import stat
from pathlib import Path

STAND_IN = "nobody" if os.geteuid() == 0 else ""


def out_of_reach(folder: Path) -> bool:
    """Whether there is a stand-in, and a private folder on the way keeps it out of `folder`."""
    folder = folder.resolve()
    steps = [step for step in (folder, *folder.parents) if step.exists()]
    return bool(STAND_IN) and not all(step.stat().st_mode & stat.S_IXOTH for step in steps)
