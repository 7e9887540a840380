"""Facts about runs that several services need."""

from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, RunStatus, Usage


def is_final(status: RunStatus.ValueType) -> bool:
    return status >= RUN_STATUS_COMPLETED


def tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens


def add_usage(total: Usage, more: Usage) -> None:
    """One unknown cost makes the sum unknown."""
    total.input_tokens += more.input_tokens
    total.output_tokens += more.output_tokens
    total.cache_read_tokens += more.cache_read_tokens
    total.cache_write_tokens += more.cache_write_tokens
    total.estimated |= more.estimated
    if total.HasField("cost_usd") and more.HasField("cost_usd"):
        total.cost_usd += more.cost_usd
    else:
        total.ClearField("cost_usd")
