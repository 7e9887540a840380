"""Finds the servers' programs, or unpacks a distribution's builds of them without installing anything."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from scripts.servers.accounts import out_of_reach

# Each program's package in Debian and in conda-forge.
PACKAGES = {
    "etcd": ("etcd-server", "etcd"),
    "nats-server": ("nats-server", "nats-server"),
    "postgres": ("postgresql", "postgresql"),
}

_IN_CHECKOUT = Path(__file__).resolve().parents[2] / ".servers"
STORE = Path("/var/cache/coterie-servers") if out_of_reach(_IN_CHECKOUT) else _IN_CHECKOUT

_DEBIAN_FOLDERS = ("usr/bin", "usr/sbin", "usr/lib/postgresql/*/bin")
# Of the dependencies that a machine lacks, the servers need the libraries, but for the JIT compiler's and Perl's.
_NEEDED = re.compile(r"postgresql-\d+|lib(?!c6$|c-|llvm|z3|.*perl).*")


class MissingProgram(Exception):
    pass


@dataclass(frozen=True)
class Program:
    path: Path
    env: dict[str, str]


def find(name: str) -> Program:
    """The program on PATH or in Debian's place for it; failing that, a copy in STORE, fetched on first use."""
    if path := shutil.which(name) or _in_debian_tree(Path("/"), name):
        return Program(Path(path).resolve(), {})
    STORE.mkdir(parents=True, exist_ok=True)
    problems = []
    with FileLock(STORE / "lock"):
        if program := _fetched(name):
            return program
        for tool, fetch in (("apt-get", _fetch_from_debian), ("micromamba", _fetch_from_conda_forge)):
            if not shutil.which(tool):
                problems.append(f"{tool} is not installed")
                continue
            print(f"Fetching {name} with {tool} into {STORE}", file=sys.stderr)
            try:
                fetch(name)
            except subprocess.CalledProcessError as error:
                problems.append(f"{tool} failed: {error.stderr.strip()[-500:]}")
            if program := _fetched(name):
                return program
    advice = f"Install {name} (Debian's package is {PACKAGES[name][0]}) and put it on PATH. It could not be fetched:"
    raise MissingProgram("\n  ".join([advice, *problems]))


def _in_debian_tree(root: Path, name: str) -> Path | None:
    paths = [path for folder in _DEBIAN_FOLDERS for path in root.glob(f"{folder}/{name}")]
    return max(paths, default=None)


def _fetched(name: str) -> Program | None:
    root = STORE / "debian" / name
    if path := _in_debian_tree(root, name):
        libraries = [*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*")]
        return Program(path, {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))} if libraries else {})
    path = STORE / "conda" / name / "bin" / name
    return Program(path, {}) if path.exists() else None


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, umask=0o022).stdout


def _fetch_from_debian(name: str) -> None:
    package = PACKAGES[name][0]
    with tempfile.TemporaryDirectory(dir=STORE) as scratch:
        work = Path(scratch)
        (work / "lists/partial").mkdir(parents=True)
        # Private lists need no root, and the machine's hooks would act on its own caches and services.
        (work / "apt.conf").write_text(
            f'Dir::State::Lists "{work}/lists";\nDir::Cache "{work}";\nDebug::NoLocking "true";\n'
            "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt = ("apt-get", "-c", work / "apt.conf")
        _run(*apt, "update")
        plan = _run(*apt, "install", "--simulate", "--no-install-recommends", package)
        lacking = re.findall(r"^Inst (\S+)", plan, re.MULTILINE)
        _run(*apt, "download", package, *filter(_NEEDED.fullmatch, lacking), cwd=work)
        for archive in work.glob("*.deb"):
            _run("dpkg", "-x", archive, work / "tree")
        # One rename, so that an interrupted fetch leaves nothing that looks finished.
        (STORE / "debian").mkdir(exist_ok=True)
        (work / "tree").rename(STORE / "debian" / name)


def _fetch_from_conda_forge(name: str) -> None:
    prefix = STORE / "conda" / name
    _run("micromamba", "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", PACKAGES[name][1])
