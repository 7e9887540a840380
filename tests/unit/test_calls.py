import pytest

from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.calls import only_read


@pytest.mark.parametrize(
    ("names", "early"),
    [
        (["files_read", "files_list"], True),
        (["files_read", "files_write"], False),
        (["files_read", "delegate"], False),
        (["no_such_tool"], False),
        ([], False),
    ],
)
def test_only_a_step_of_reads_may_run_before_it_is_stored(names, early):
    assert only_read([ToolCall(name=name) for name in names]) is early
