"""The gRPC edge of meetings: who may convene, watch, speak and end."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from coterie import access, budgets, ids, limits, names, paging, times
from coterie.access import Action, AsAgent
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, denied, hidden, invalid, not_found
from coterie.internal.v1 import convening_pb2
from coterie.internal.v1.convening_pb2 import Minutes
from coterie.internal.v1.tasks_pb2 import Task
from coterie.rpc.serving import Caller
from coterie.runs import is_final
from coterie.v1 import meetings_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie.v1.runs_pb2 import RUN_STATUS_CANCELLED, RUN_STATUS_RUNNING, Usage
from coterie_meetings import cues, floor
from coterie_meetings.driver import Driver
from coterie_meetings.records import MeetingRecords

_PER_PAGE = 50


def _shown(minutes: Minutes, after: int = 0) -> pb.Meeting:
    meeting = pb.Meeting(speaking=(pb.MeetingTurn(agent=c.agent, run=cues.run_of(minutes, c)) for c in minutes.cues))
    meeting.MergeFrom(minutes.meeting)
    del meeting.turns[: max(after, 0)]
    return meeting


def _outcome(minutes: Minutes) -> Minutes:
    return Minutes(meeting=_shown(minutes, len(minutes.meeting.turns)), origin=minutes.origin)


def _within(name: str, given: int, default: int, least: int, most: int) -> int:
    if given and not least <= given <= most:
        raise invalid(f"{name} must be from {least} to {most}")
    return given or default


def _text(text: str, what: str) -> str:
    if not text.strip() or len(text) > limits.TURN_CHARS:
        raise invalid(f"{what} must have from 1 to {limits.TURN_CHARS} characters")
    return text.strip()


class MeetingService:
    def __init__(self, directory: Directory, records: MeetingRecords, driver: Driver) -> None:
        self._directory = directory
        self._records = records
        self._driver = driver

    def _agents(self, start: pb.StartMeetingRequest, user: User, as_agent: bool) -> list[str]:
        """The facilitator and then the participants, if the person may bring them together."""
        if len(start.participants) > limits.PARTICIPANTS:
            raise invalid(f"a meeting may have {limits.PARTICIPANTS} participants")
        facilitator = access.agent_for(self._directory, user, start.facilitator, Action.MEET)
        agents = [facilitator, *(access.agent_for(self._directory, user, n, Action.CHAT) for n in start.participants)]
        for agent in agents:
            access.decide(AsAgent(user) if as_agent else user, agent, Action.CHAT).require()
            if stop := self._directory.stop_on(agent.spec.name):
                raise CoterieError(Code.FAILED_PRECONDITION, f"{stop.by} has paused {agent.spec.name}")
        if len(named := list(dict.fromkeys(agent.spec.name for agent in agents))) < 2:
            raise invalid("a meeting needs a participant besides its facilitator")
        return named

    async def _convene(self, meeting_id: str, start: pb.StartMeetingRequest, origin: Task) -> Minutes:
        if known := await self._records.get(meeting_id):
            return known
        user = self._directory.users_by_id[origin.user_id]
        facilitator, *participants = agents = self._agents(start, user, origin.as_agent)
        most_tokens = origin.allowance if origin.HasField("allowance") else budgets.tree_tokens(self._directory)
        shared = origin.shared_with or (start.shared and not start.test)
        readers = dict.fromkeys([*origin.shared_with, *agents]) if shared else ()
        meeting = pb.Meeting(
            id=meeting_id,
            topic=_text(start.topic, "the topic"),
            facilitator=facilitator,
            participants=participants,
            format=start.format or pb.MEETING_FORMAT_FACILITATED,
            user=user.name,
            parent=origin.parent or None,
            shared_with=readers,
            test=start.test,
            status=RUN_STATUS_RUNNING,
            usage=Usage(cost_usd=0),
            max_turns=_within("the turns", start.max_turns, limits.DEFAULT_TURNS, 3, limits.MAX_TURNS),
            max_seconds=_within("the seconds", start.max_seconds, limits.DEFAULT_SECONDS, 1, limits.MAX_SECONDS),
            max_tokens=_within("the tokens", start.max_tokens, most_tokens, 1, most_tokens),
            created_at=times.now(),
        )
        floor.begin(minutes := Minutes(meeting=meeting, origin=origin))
        if not await self._records.create(minutes):
            return await self._convene(meeting_id, start, origin)
        self._driver.drive(minutes)
        return minutes

    def _may_see(self, minutes: Minutes, caller: Caller) -> bool:
        user = self._directory.users_by_id[caller.user.id]
        return access.may_read_history(self._directory, user, minutes.origin.user_id, minutes.meeting.shared_with)

    def _require_sight(self, meeting: str, minutes: Minutes | None, caller: Caller) -> Minutes:
        message = f"there is no meeting {names.quoted(meeting)}; `coterie meetings list` shows yours"
        if minutes is None:
            raise not_found(message)
        if not self._may_see(minutes, caller):
            raise hidden(message, "the meeting is someone else's", minutes.meeting.facilitator)
        return minutes

    async def _get(self, meeting: str, caller: Caller) -> Minutes:
        return self._require_sight(meeting, await self._records.get(meeting) if meeting.isprintable() else None, caller)

    async def StartMeeting(self, request: pb.StartMeetingRequest, caller: Caller) -> pb.StartMeetingResponse:
        origin = Task(user_id=caller.user.id, as_agent=request.shared)
        minutes = await self._convene(
            ids.derived("meeting", caller.user.id, request.request_id or ids.fresh()), request, origin
        )
        if minutes.meeting.topic != request.topic.strip():
            raise CoterieError(Code.ALREADY_EXISTS, "this request id was used for another meeting")
        return pb.StartMeetingResponse(meeting=_shown(self._require_sight("", minutes, caller)))

    async def GetMeeting(self, request: pb.GetMeetingRequest, caller: Caller) -> pb.GetMeetingResponse:
        return pb.GetMeetingResponse(meeting=_shown(await self._get(request.id, caller)))

    async def WatchMeeting(
        self, request: pb.WatchMeetingRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchMeetingResponse]:
        after = request.after
        async with aclosing(self._driver.follow(await self._get(request.id, caller))) as changes:
            async for minutes in changes:
                await self._driver.wait_for_runs(minutes)
                yield pb.WatchMeetingResponse(update=_shown(self._require_sight(request.id, minutes, caller), after))
                after = max(after, len(minutes.meeting.turns))

    async def ListMeetings(self, request: pb.ListMeetingsRequest, caller: Caller) -> pb.ListMeetingsResponse:
        size = min(paging.page_size(request.page_size), _PER_PAGE)
        fetch = partial(self._records.newest, caller.user.id)
        visible = await paging.filtered(fetch, lambda minutes: self._may_see(minutes, caller), request.page_token, size)
        meetings, token = paging.page(((token, _outcome(minutes).meeting) for token, minutes in visible), size)
        return pb.ListMeetingsResponse(meetings=meetings, next_page_token=token)

    async def SpeakInMeeting(self, request: pb.SpeakInMeetingRequest, caller: Caller) -> pb.SpeakInMeetingResponse:
        minutes, text = await self._get(request.id, caller), _text(request.text, "what you say")
        key, heard = ids.derived(caller.user.id, request.request_id or ids.fresh()), False

        def speak(minutes: Minutes) -> None:
            nonlocal heard
            if len(minutes.request_ids) >= limits.MAX_TURNS:
                raise CoterieError(Code.FAILED_PRECONDITION, f"people may speak {limits.MAX_TURNS} times in a meeting")
            heard = key in minutes.request_ids or not minutes.meeting.ending
            if heard and key not in minutes.request_ids:
                minutes.request_ids.append(key)
                floor.person_spoke(minutes, caller.user.name, text)
                # The runs have the convener's rights, so after another's words shared files change only by approval.
                minutes.origin.personal_data |= caller.user.id != minutes.origin.user_id

        await self._driver.change(minutes, speak)
        if not heard:
            raise CoterieError(Code.FAILED_PRECONDITION, "the meeting has ended")
        return pb.SpeakInMeetingResponse()

    async def EndMeeting(self, request: pb.EndMeetingRequest, caller: Caller) -> pb.EndMeetingResponse:
        minutes = await self._get(request.id, caller)
        if minutes.origin.user_id != caller.user.id:
            raise denied("only its convener may end a meeting", minutes.meeting.facilitator)
        await self._driver.change(minutes, partial(floor.end, why=f"{caller.user.name} ended it"))
        return pb.EndMeetingResponse()

    async def Convene(self, request: convening_pb2.ConveneRequest) -> AsyncIterator[convening_pb2.ConveneResponse]:
        self._directory.require_fresh()
        first = await self._convene(request.id, request.start, request.origin)
        async with aclosing(self._driver.follow(first)) as changes:
            async for minutes in changes:
                if minutes.version == first.version or is_final(minutes.meeting.status):
                    yield convening_pb2.ConveneResponse(minutes=_outcome(minutes))

    async def Adjourn(self, request: convening_pb2.AdjournRequest) -> convening_pb2.AdjournResponse:
        never = pb.Meeting(
            id=request.id, status=RUN_STATUS_CANCELLED, usage=Usage(cost_usd=0), summary="It never began."
        )
        await self._records.create(minutes := Minutes(meeting=never))
        minutes = await self._records.get(request.id) or minutes
        await self._driver.change(minutes, partial(floor.end, why="the run that convened it was stopped", cancel=True))
        *_, last = [each async for each in self._driver.follow(minutes)]
        return convening_pb2.AdjournResponse(minutes=_outcome(last))
