"""Real etcd, NATS and PostgreSQL on loopback, for tests and development."""

from scripts.servers.certificates import make_certificates
from scripts.servers.etcd import Etcd
from scripts.servers.nats import Nats
from scripts.servers.ports import free_port
from scripts.servers.postgres import Postgres
from scripts.servers.process import Process

__all__ = ["Etcd", "Nats", "Postgres", "Process", "free_port", "make_certificates"]
