"""`can-i` and the audit log."""

from coterie import access, edges, names, paging, paths
from coterie.access import Action, Decision, Principal
from coterie.directory import Directory
from coterie.errors import invalid
from coterie.rpc.serving import Caller
from coterie.storage.audit import AuditLog
from coterie.tool_rights import TOOL_RIGHTS
from coterie.v1 import access_pb2 as pb
from coterie.v1.agents_pb2 import Agent
from coterie.v1.people_pb2 import User
from coterie_registry.follow_ups import FollowUps


class AccessService:
    def __init__(self, directory: Directory, audit: AuditLog, follow_ups: FollowUps) -> None:
        self._directory = directory
        self._audit = audit
        self._follow_ups = follow_ups

    async def CheckAccess(self, request: pb.CheckAccessRequest, caller: Caller) -> pb.CheckAccessResponse:
        agent = access.agent_for(self._directory, caller.user, request.agent, Action.SEE)
        action = names.canonical(request.action)
        if action in tuple(Action):
            decision = self._action(caller.user, agent, Action(action), request.path)
        elif action in TOOL_RIGHTS:
            decision = self._tool(caller.user, agent, action, request.path)
        else:
            hint = (
                names.did_you_mean(action, [*map(str, Action), *TOOL_RIGHTS])
                or f"; use a tool's name, or: {', '.join(Action)}"
            )
            raise invalid(f"there is no action {names.quoted(action)}{hint}")
        return pb.CheckAccessResponse(allowed=decision.allowed, reason=decision.reason)

    def _action(self, who: Principal, agent: Agent, action: Action, path: str) -> Decision:
        if action is Action.DELEGATE and path:
            return edges.decide_delegation(self._directory, who, [agent.spec.name], names.canonical(path))
        if action is Action.MEET and path:
            return edges.decide_invitation(self._directory, who, [agent.spec.name], names.canonical(path))
        home = access.home_of(who, agent)
        return access.decide(who, agent, action, paths.resolve(path, home) or home)

    def _tool(self, user: User, agent: Agent, tool: str, path: str) -> Decision:
        """As a run in a new chat would be answered."""
        who = access.principal_in_chat(user, agent)
        group, switch = TOOL_RIGHTS[tool]
        decisions = [access.decide(who, agent, Action.CHAT), access.decide_tool(agent, group, switch)]
        if group == "files":
            decisions.append(self._action(who, agent, Action.WRITE if switch == "stage_changes" else Action.READ, path))
        elif tool in ("delegate", "meeting_start"):
            decisions.append(self._action(who, agent, Action.DELEGATE if tool == "delegate" else Action.MEET, path))
        refusal = next((decision for decision in decisions if not decision), None)
        return Decision(True, "; ".join(decision.reason for decision in decisions[1:])) if refusal is None else refusal

    async def ListAuditEvents(self, request: pb.ListAuditEventsRequest, caller: Caller) -> pb.ListAuditEventsResponse:
        user, agent, actor = caller.user, "", names.canonical(request.actor)
        sees_all = access.is_admin(user)
        if request.agent:
            found = access.agent_for(self._directory, user, request.agent, Action.SEE)
            agent, sees_all = found.spec.name, bool(access.decide(user, found, Action.MANAGE))
        if not actor.isprintable():
            raise invalid(f"there is no person {names.quoted(actor)}")
        if not sees_all and actor not in ("", user.name):
            access.require_admin(user, "read what others did")
        await self._audit.flush()
        await self._follow_ups.catch_up()
        size = paging.page_size(request.page_size)
        # A refusal may have been told as "there is no such thing", so people do not read their own.
        wanted = {True} if request.refused_only else {True, False}
        actor, wanted = (actor, wanted) if sees_all else (user.name, wanted - {True})
        events, token = paging.page(await self._audit.newest(agent, actor, wanted, request.page_token, size + 1), size)
        return pb.ListAuditEventsResponse(events=events, next_page_token=token)
