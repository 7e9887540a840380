import pytest

from coterie.runs import add_usage
from coterie.v1.providers_pb2 import Provider
from coterie.v1.runs_pb2 import Usage
from coterie_runner import prices

ANTHROPIC = Provider(kind="PROVIDER_KIND_ANTHROPIC")


def cost(provider, model, **counts):
    prices.set_cost(usage := Usage(**counts), provider, model)
    return usage.cost_usd if usage.HasField("cost_usd") else None


def test_a_listed_model_costs_its_list_price_with_cached_tokens_apart():
    counts = {"input_tokens": 10_000, "cache_read_tokens": 6000, "cache_write_tokens": 1000, "output_tokens": 500}
    assert cost(ANTHROPIC, "claude-sonnet-4-5", **counts) == pytest.approx(
        (3000 * 3 + 6000 * 0.3 + 1000 * 3.75 + 500 * 15) / 1e6
    )
    assert prices.context_window(ANTHROPIC, "claude-sonnet-4-5") == 200_000


def test_an_unknown_price_is_not_zero_but_a_price_of_zero_is():
    free = Provider(kind="PROVIDER_KIND_OPENAI", models={"m": {"input_price": 0, "output_price": 0}})
    assert (cost(ANTHROPIC, "no-such-model", input_tokens=5), cost(free, "m", input_tokens=5)) == (None, 0)


def test_one_unknown_cost_makes_the_sum_unknown():
    total = Usage(cost_usd=0)
    for part in (Usage(cost_usd=1), Usage(input_tokens=1), Usage(cost_usd=1)):
        add_usage(total, part)
    assert not total.HasField("cost_usd")
