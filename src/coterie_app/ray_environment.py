"""The environment that Ray must have before it is imported or started. Tests and scripts use it too."""

import os
import secrets
import site
import tempfile
from pathlib import Path

from coterie.private_files import write_private

# Ray puts Unix sockets, whose paths are limited to about 100 bytes, some 65 bytes below its folder.
_LONGEST_PARENT = 16


def make_ray_folder() -> Path:
    """A private folder that serves as Ray's HOME and holds its logs and sockets."""
    short = len(tempfile.gettempdir()) <= _LONGEST_PARENT
    folder = Path(tempfile.mkdtemp(prefix="coterie-", dir=None if short else "/tmp"))
    # Without this file, a head asks the metadata addresses of three clouds which of them hosts it.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return folder


def ray_environment(folder: Path, *, loopback_only: bool, own_cluster: bool) -> dict[str, str]:
    """`loopback_only` keeps a single node off the network, and forbids a second node."""
    environment = {
        name: value
        for name, value in os.environ.items()
        # Hosts get their settings by a call, and provider keys from the registry.
        if not (name.startswith("COTERIE_") or name.endswith(("_API_KEY", "_AUTH_TOKEN")) or name == "RAY_ADDRESS")
        or (name == "RAY_AUTH_TOKEN" and not own_cluster)
    }
    token = Path.home() / ".ray" / "auth_token"
    if own_cluster:
        environment.pop("RAY_AUTH_TOKEN_PATH", None)
        environment["RAY_AUTH_MODE"] = "token"
        write_private(folder / ".ray" / "auth_token", secrets.token_hex(32))
    elif token.exists() and "RAY_AUTH_TOKEN" not in environment:
        environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    if loopback_only:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return environment | {
        "HOME": str(folder),
        # Python finds packages from `pip install --user` through HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",
        "RAY_DEDUP_LOGS": "0",
        "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR"),
        "RAY_COLOR_PREFIX": "0",
    }
