"""A host's metrics. No label names an agent or a person, so their number stays small."""

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]


class HostMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.runs = Counter("coterie_runs", "Runs that ended", ["status"], registry=registry)
        self.model_calls = Counter("coterie_model_calls", "Model calls", ["provider", "outcome"], registry=registry)
        self.tokens = Counter("coterie_tokens", "Tokens used", ["provider", "direction"], registry=registry)
        self.tool_calls = Counter("coterie_tool_calls", "Tool calls", ["tool", "outcome"], registry=registry)
        self.sessions = Gauge("coterie_sessions", "Sessions that have a run under way", registry=registry)
        self.running = Gauge("coterie_runs_running", "Runs that hold a capacity slot", registry=registry)
        self.queued = Gauge("coterie_runs_queued", "Runs that wait for a capacity slot", registry=registry)
