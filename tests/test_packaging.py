"""The main job from an installed Coterie, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.install import Up, eventually
from tests.support.scripts import startup_company

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job(tmp_path, model, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        subprocess.run([*UV, "build", "--out-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    install = [*UV, "pip", "install", "--python", tmp_path / "venv", "-c", ROOT / "requirements.lock", requirement]
    subprocess.run(install, check=True, cwd=tmp_path)
    shutil.copytree(ROOT / "examples" / "startup", tmp_path / "startup")
    command, model.script = tmp_path / "venv" / "bin" / "coterie", startup_company

    with Up(tmp_path, "--hosts", "1", command=[command]) as up:

        def coterie(*arguments):
            environment = os.environ | up.env | {"COTERIE_URL": "", "COTERIE_TOKEN": ""}
            return subprocess.run(
                [command, *arguments], env=environment, cwd=tmp_path, check=True, stdout=subprocess.PIPE
            )

        eventually(lambda: "is ready" in up.log.read_text())
        coterie("provider", "add", "local", "--kind", "openai", "--base-url", f"{model.url}/v1", "--model", "m")
        coterie("apply", "startup")
        run = json.loads(coterie("run", "lead", "What is left before launch?", "--json").stdout)

    assert run["output"].count("Status: # ") == len(run["children"]) == 2
