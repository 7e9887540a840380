"""The npm package oidc-provider as a process, and a stand-in for a person's browser."""

import json
import subprocess
from pathlib import Path

import httpx2

from scripts.servers import Process, free_port

SECRET = "client-secret-5d0c7be1"
_PACKAGE = Path(__file__).parent / "oidc"


class OidcProvider(Process):
    def __init__(self, folder: Path):
        if not (_PACKAGE / "node_modules" / ".package-lock.json").exists():
            install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            subprocess.run(install, cwd=_PACKAGE, check=True)
        port, log = free_port(), folder / "oidc.log"
        self.issuer = f"http://127.0.0.1:{port}"
        super().__init__(
            ["node", _PACKAGE / "provider.js", str(port)],
            log,
            env={"CLIENT_SECRET": SECRET},
            ready=lambda: log.exists() and "listening" in log.read_text(),
        )

    def visit(self, url, **person):
        """Signs in with these claims, and returns the address that the provider sends the browser to."""
        with httpx2.Client(base_url=self.issuer, trust_env=False) as browser:
            page = browser.get(url).headers["location"]
            resume = browser.get(page, params={"person": json.dumps(person)}).headers["location"]
            return httpx2.URL(browser.get(resume).headers["location"])
