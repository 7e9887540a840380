import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
def test_no_fault_loses_or_repeats_work_and_a_broken_fence_is_noticed():
    done = subprocess.run(
        [sys.executable, "-m", "tests.chaos"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
