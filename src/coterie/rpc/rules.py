"""Who may make each public call. A server refuses to serve a method that is not listed here."""

from enum import Enum


class Rule(Enum):
    """The server checks the first four before the handler runs. For the last two, the handler's accessor does."""

    OPEN = "anyone: the request carries the credential"
    PERSON = "anyone who is signed in, for what is theirs or what they may see"
    BUILDER = "an admin or a creator"
    ADMIN = "an admin"
    AGENT = "by role on the agent that the request names"
    OBJECT = "whoever may see the run, proposal or meeting that the request names"


_BY_SERVICE = {
    "AccessService": {Rule.AGENT: "CheckAccess", Rule.PERSON: "ListAuditEvents"},
    "AgentService": {
        Rule.PERSON: "ListAgents",
        Rule.BUILDER: "CreateAgent DuplicateAgent",
        Rule.AGENT: "GetAgent UpdateAgent ListAgentRevisions RetireAgent RestoreAgent",
    },
    "BudgetService": {Rule.PERSON: "ListBudgets", Rule.AGENT: "SetBudget RemoveBudget ListUsage Pause Resume"},
    "FileService": {Rule.AGENT: "ListFiles GetFile PutFile DeleteFile ListFileVersions RestoreFile"},
    "MeetingService": {
        Rule.PERSON: "ListMeetings",
        Rule.AGENT: "StartMeeting",
        Rule.OBJECT: "GetMeeting WatchMeeting SpeakInMeeting EndMeeting",
    },
    "MemoryService": {Rule.AGENT: "ListMemories PutMemory DeleteMemory"},
    "OrganizationService": {Rule.PERSON: "Apply Export"},
    "PeopleService": {
        Rule.OPEN: "RedeemInvite SignIn StartSso FinishSso",
        Rule.PERSON: "GetCurrentUser ListUsers CreateToken ListTokens RevokeToken "
        "GetSignInMethods SetPassword SignOut StartSsoLink",
        Rule.ADMIN: "InviteUser SetUserRole DeactivateUser ReactivateUser",
    },
    "ProposalService": {
        Rule.PERSON: "ListProposals",
        Rule.OBJECT: "GetProposal ApproveProposals RejectProposals ShareProposal UndoProposal",
    },
    "ProviderService": {
        Rule.BUILDER: "ListProviders",
        Rule.ADMIN: "AddProvider UpdateProvider RemoveProvider SetDefaultModel",
    },
    "RunnerService": {
        Rule.PERSON: "GetStatus",
        Rule.ADMIN: "ScaleHosts",
        Rule.AGENT: "StartRun GetPrompt ListRuns ListSessions",
        Rule.OBJECT: "WatchRun CancelRun GetRun",
    },
    "TeamService": {Rule.AGENT: "ListEdges ListReach"},
}

RULES = {
    f"coterie.v1.{service}.{method}": rule
    for service, rules in _BY_SERVICE.items()
    for rule, methods in rules.items()
    for method in methods.split()
}
