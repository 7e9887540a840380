"""Short forms of the calls about accounts. Those that can be refused return the refusal."""

from concurrent.futures import ThreadPoolExecutor

from coterie.client import Client, CoterieError
from coterie.v1 import access_pb2
from coterie.v1 import people_pb2 as pb

PASSWORD = "a long enough passphrase"


def outcome(call, request):
    try:
        return call(request)
    except CoterieError as error:
        return error


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: outcome(*call), calls))


def stranger(install):
    return Client(install.url, "").people


def sign_in(install, name, password=PASSWORD):
    return outcome(stranger(install).sign_in, pb.SignInRequest(name=name, password=password))


def with_password(install):
    person = install.person()
    person.people.set_password(pb.SetPasswordRequest(password=PASSWORD))
    return person


def works(install, token):
    answer = outcome(Client(install.url, token).people.get_current_user, pb.GetCurrentUserRequest())
    return not isinstance(answer, CoterieError)


def audit(reader, target=None):
    events = reader.access.list_audit_events(access_pb2.ListAuditEventsRequest(page_size=1000)).events
    return [event for event in reversed(events) if target in (None, event.target)]
