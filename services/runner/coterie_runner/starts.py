"""Checks a request for a run, and turns it into the run's first entry."""

import hashlib

from coterie import access, ids, limits, times
from coterie.access import Action, AsAgent
from coterie.errors import Code, CoterieError, hidden, invalid, not_found
from coterie.internal.v1.journal_pb2 import STOP_DONE, Accepted, Message, Part, Reply, SessionHeader
from coterie.internal.v1.tasks_pb2 import Attached, Task
from coterie.v1 import runs_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_runner import attachments, emergency
from coterie_runner.host import NewRun
from coterie_runner.turn import Equipment


def _accepted(run: str, agent: str, user: User, text: str) -> Accepted:
    nothing = pb.Usage(cost_usd=0)
    described = pb.Run(
        id=run,
        session=ids.session_of(run),
        agent=agent,
        user=user.name,
        status=pb.RUN_STATUS_QUEUED,
        input=text,
        usage=nothing,
        tree_usage=nothing,
        created_at=times.now(),
    )
    return Accepted(run=described, user_id=user.id)


def digest_of(request: pb.StartRunRequest) -> str:
    """Tells a repeat of a request from another request with the same id. It clears the request's `detail`."""
    request.ClearField("detail")
    return hashlib.sha256(request.SerializeToString()).hexdigest()[:16]


def _check_sizes(request: pb.StartRunRequest) -> None:
    if not request.text.strip() and not request.attachments:
        raise invalid("the message is empty")
    if len(request.text.encode()) > limits.INPUT_BYTES:
        raise invalid(f"a message may have {limits.size(limits.INPUT_BYTES)}; put longer text in a file")
    if len(request.history) > limits.HISTORY_MESSAGES or request.ByteSize() > limits.REQUEST_BYTES:
        raise invalid(f"a request may have {limits.HISTORY_MESSAGES} messages and {limits.size(limits.REQUEST_BYTES)}")
    if len(request.request_id) > limits.REQUEST_ID_CHARS:
        raise invalid(f"a request id may have {limits.REQUEST_ID_CHARS} characters")
    if request.session and (request.history or request.instructions):
        raise invalid("history and instructions are for a new session")


async def _no_files(path: str) -> tuple[str, bytes]:
    raise invalid("an earlier message can carry only data, not the agent's files")


async def _history(request: pb.StartRunRequest) -> list[Message]:
    messages = []
    for prior in request.history:
        if prior.from_agent:
            messages.append(Message(reply=Reply(parts=[Part(text=prior.text)], stop=STOP_DONE)))
        else:
            attached = await attachments.gather(prior.attachments, _no_files)
            messages.append(Message(user=prior.text + attached.text, images=attached.images))
    return messages


def _attach(accepted: Accepted, attached: Attached) -> None:
    accepted.attached.CopyFrom(attached)
    accepted.run.attachments.extend(attached.names)
    accepted.run.saw_personal_data |= attached.personal


async def from_request(equipment: Equipment, request: pb.StartRunRequest, run: str, user: User) -> NewRun:
    directory = equipment.directory
    _check_sizes(request)
    agent = access.agent_for(directory, user, request.agent, Action.CHAT)
    name, who = agent.spec.name, access.principal_in_chat(user, agent)
    if stop := directory.stop_on(name):
        raise CoterieError(Code.FAILED_PRECONDITION, f"{emergency.describe(stop)}; `coterie resume` ends that")
    accepted = _accepted(run, name, user, request.text)
    accepted.run.as_agent, accepted.run.test = isinstance(who, AsAgent), request.test
    if accepted.run.as_agent and not request.test:
        accepted.run.shared_with.append(name)
    if request.attachments:
        _attach(
            accepted,
            await attachments.gather(request.attachments, attachments.opener(equipment.workspace.files, who, agent)),
        )
    return NewRun(accepted, request.instructions, await _history(request))


def check_session(equipment: Equipment, user: User, run: pb.Run, found: tuple[SessionHeader, bool] | None) -> None:
    """Whether a run may join the session that it names."""
    if found is None:
        raise not_found(ids.no_session(run.session))
    header, delegated = found
    session = header.session
    if not access.may_read_history(equipment.directory, user, header.user_id, session.shared_with):
        raise hidden(ids.no_session(run.session), "the session is someone else's", session.agent)
    if session.agent != run.agent:
        raise invalid(f"the session {session.id} is with {session.agent}, not {run.agent}")
    if delegated:
        raise invalid("this session belongs to a delegation or a meeting; go on in the one that started it")
    if session.test != run.test:
        raise invalid(f"this session is {'' if session.test else 'not '}a test, and all of its runs must be the same")
    if session.as_agent != run.as_agent:
        kind = "shared" if session.as_agent else "private"
        raise CoterieError(
            Code.FAILED_PRECONDITION, f"this chat is {kind}, and {run.agent} has changed its mode; start a new one"
        )


def from_task(equipment: Equipment, task: Task) -> NewRun:
    """The service that sends it has decided that it may start."""
    accepted = _accepted(task.run, task.to, equipment.directory.users_by_id[task.user_id], task.text)
    run = accepted.run
    run.parent, run.as_agent, run.test, run.saw_personal_data = (
        task.parent,
        task.as_agent,
        task.test,
        task.personal_data,
    )
    run.shared_with.extend(task.shared_with)
    accepted.chain.extend(task.chain)
    run.root, run.woken_by, run.meeting = task.root, task.woken_by, task.seating.meeting
    if task.HasField("allowance"):
        accepted.allowance = task.allowance
    accepted.timeout_seconds = task.timeout_seconds
    _attach(accepted, task.attached)
    if task.HasField("wakes"):
        accepted.wakes.CopyFrom(task.wakes)
    if run.meeting:
        accepted.seating.CopyFrom(task.seating)
    if not task.parent:
        run.ClearField("parent")
    return NewRun(accepted, task.instructions, by_person=False)


def check_follow_up(run: pb.Run, header: SessionHeader) -> None:
    session = header.session
    if (session.agent, session.as_agent, session.shared_with) != (run.agent, run.as_agent, run.shared_with):
        raise invalid(f"that task was not with {run.agent} in its present mode; give a new task instead")
