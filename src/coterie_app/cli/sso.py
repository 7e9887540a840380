"""The command's side of single sign-on: a listener on loopback that the browser comes back to."""

import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from coterie.client import Client
from coterie.errors import Code, CoterieError
from coterie.names import quoted
from coterie.v1 import people_pb2 as pb
from coterie_app.cli.output import note

_WAIT_SECONDS = 600


def sign_on(client: Client, port: int, invite: str, link: bool) -> pb.FinishSsoResponse:
    arrivals: queue.Queue[dict[str, str]] = queue.Queue()

    class Callback(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = dict(parse_qsl(urlsplit(self.path).query))
            if query.get("state") != flow.state:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this page and go back to the terminal.\n")
            arrivals.put(query)

        def log_message(self, format: str, *args: object) -> None:
            """The address holds the code."""

    with ThreadingHTTPServer(("127.0.0.1", port), Callback) as server:
        back = f"http://127.0.0.1:{server.server_port}/callback"
        if link:
            flow = client.people.start_sso_link(pb.StartSsoLinkRequest(redirect_url=back)).flow
        else:
            flow = client.people.start_sso(pb.StartSsoRequest(redirect_url=back, invite=invite)).flow
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        note(f"Open this in a browser on this machine:\n  {flow.url}")
        try:
            query = arrivals.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            raise CoterieError(Code.DEADLINE_EXCEEDED, "the browser did not come back; try again") from None
        finally:
            server.shutdown()
    if "code" not in query:
        why = query.get("error_description") or query.get("error", "")
        raise CoterieError(Code.UNAUTHENTICATED, f"the provider refused the sign-in: {quoted(why)}")
    return client.people.finish_sso(pb.FinishSsoRequest(ticket=flow.ticket, state=query["state"], code=query["code"]))
