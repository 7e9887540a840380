"""The operator's settings: flags, and COTERIE_* variables. docs/cluster.md lists them."""

import ipaddress
from dataclasses import dataclass, field

from coterie.errors import invalid
from coterie.tls import TlsFiles

SERVICES = ("registry", "runner", "delegation", "meetings", "workspace", "gateway")
LOOPBACK = "127.0.0.1"
# In the data folder: where `coterie recover` finds the registry of `coterie up`.
ADDRESS_FILE = "registry.address"


def is_loopback(address: str) -> bool:
    """`address` is HOST or HOST:PORT, or a list of them."""
    first = address.partition(",")[0]
    host = first.rpartition(":")[0].strip("[]") if first.count(":") == 1 or "]" in first else first
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, repr=False)
class Settings:
    """URLs may hold passwords, so this is never printed."""

    key_file: str
    admin_token_file: str
    # Empty for `serve`.
    data: str = ""
    bind: str = LOOPBACK
    http_port: int = 0
    grpc_port: int = 0
    # Where each gRPC service is dialled.
    addresses: dict[str, str] = field(default_factory=dict)
    etcd: str = ""
    nats: str = ""
    database: str = ""
    ray: str = ""
    tls: TlsFiles = field(default_factory=TlsFiles)
    http_tls: TlsFiles = field(default_factory=TlsFiles)
    etcd_tls: TlsFiles = field(default_factory=TlsFiles)
    nats_tls: TlsFiles = field(default_factory=TlsFiles)
    plaintext: bool = False
    hosts: int | None = None
    host_capacity: int = 5000
    host_queue: int = 10_000

    def address(self, service: str) -> str:
        if not self.addresses.get(service):
            raise invalid(f"this service needs the address of the {service}; set COTERIE_{service.upper()}=HOST:PORT")
        return self.addresses[service]

    def require_safe(self, host: str, tls: TlsFiles) -> None:
        if not (is_loopback(host) or tls.cert or self.plaintext):
            raise invalid(
                f"tokens would cross the network in clear at {host}; set COTERIE_TLS_CERT, COTERIE_TLS_KEY and "
                "COTERIE_TLS_CA, or COTERIE_PLAINTEXT=1 if something else encrypts the traffic"
            )
