"""How the servers are addressed."""

from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

USER = "coterie"


def loopback_url(scheme: str, port: int, password: str | None = None) -> str:
    credentials = f"{USER}:{quote(password, safe='')}@" if password else ""
    return f"{scheme}://{credentials}127.0.0.1:{port}"


def status_page(port: int, path: str) -> str:
    """The body of a server's monitoring page, or nothing if it reports a failure."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else ""
