import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from coterie_workspace.diffs import unified

texts = st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "\n", "--- x\n", "d", "\f"]), max_size=25).map("".join)


@settings(max_examples=60)
@given(texts, texts)
def test_a_diff_is_exact_enough_for_git_to_apply(tmp_path_factory, before, after):
    folder = tmp_path_factory.mktemp("diff")
    (folder / "f").write_bytes(before.encode())
    hunks = "".join(unified(before, after))
    assert bool(hunks) == (before != after)
    if hunks:
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn"], input=f"--- a/f\n+++ b/f\n{hunks}".encode(), cwd=folder, check=True
        )
    assert (folder / "f").read_bytes() == after.encode()


def test_one_changed_line_of_a_large_file_is_a_small_diff():
    lines = [f"line {n % 7}\n" for n in range(300_000)]
    assert len(list(unified("".join(lines), "".join([*lines[:1000], "new\n", *lines[1001:]])))) == 9
