import pytest

from coterie.orgfiles import FolderError, read_folder


@pytest.fixture
def make(tmp_path):
    """Writes files under a new folder and returns it."""

    def make(files):
        root = tmp_path / "org"
        root.mkdir(exist_ok=True)
        for path, content in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        return root

    return make


@pytest.fixture
def problems():
    """The problems of a folder, with paths from its root."""

    def problems(root):
        with pytest.raises(FolderError) as caught:
            read_folder(root)
        return [problem.removeprefix(f"{root}/") for problem in caught.value.problems]

    return problems
