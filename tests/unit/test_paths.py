from hypothesis import given
from hypothesis import strategies as st

from coterie import access, paths
from coterie.access import Action
from coterie.errors import CoterieError
from coterie.v1.agents_pb2 import Agent, AgentSpec
from coterie.v1.people_pb2 import User

HOME = "users/ana/workspace"
pieces = st.sampled_from(
    [*paths.AREAS, "Users", "ana", "ANA", " bo", "bo", "context", "..", ".", "", "\\", "\0", "e\u0301"]
)


@given(
    st.lists(pieces, max_size=6).map("/".join), st.integers(1, 4), st.integers(1, 3), st.sampled_from(["read", "write"])
)
def test_no_path_leaves_the_agent_or_opens_another_persons_space(path, mode, platform_role, action):
    try:
        resolved = paths.resolve(path, HOME)
    except CoterieError as error:
        assert ".." in error.message or "control character" in error.message
        return
    parts = resolved.split("/")
    assert not resolved or (parts[0] in paths.AREAS and not {"", ".", ".."} & set(parts))
    assert paths.resolve(resolved, HOME) == resolved
    agent = Agent(spec=AgentSpec(name="a", mode=mode, members={"ana": "ROLE_MANAGER"}))
    if parts[0] == "users" and access.decide(
        User(id="1", name="ana", role=platform_role), agent, Action(action), resolved
    ):
        assert parts[1] == "ana"
