"""What is known of a model: its price and its context window. The provider's own settings come first."""

from functools import lru_cache

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo
from genai_prices.types import Provider as Vendor

from coterie.v1.providers_pb2 import ModelSettings, Provider
from coterie.v1.runs_pb2 import Usage
from coterie.vendors import base_url

# For a model that nothing is known of. If its window is smaller, the provider's refusal triggers compaction.
_UNKNOWN_WINDOW = 128_000
_NO_SETTINGS = ModelSettings()


@lru_cache(maxsize=1024)
def _listed(url: str, model: str) -> tuple[Vendor, ModelInfo] | None:
    """Looks up by address: the same model costs something else, or nothing, on another server."""
    try:
        return get_snapshot().find_provider_model(model, None, None, url)
    except LookupError:
        return None


def settings_of(provider: Provider, model: str) -> ModelSettings:
    return provider.models.get(model, _NO_SETTINGS)


def context_window(provider: Provider, model: str) -> int:
    listed = _listed(base_url(provider.kind, provider.base_url), model)
    return settings_of(provider, model).context_window or (listed and listed[1].context_window) or _UNKNOWN_WINDOW


def set_cost(usage: Usage, provider: Provider, model: str) -> None:
    """Leaves the cost unset if the price is unknown."""
    own = settings_of(provider, model)
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    usage.input_tokens = max(usage.input_tokens, read + written)
    if own.HasField("input_price"):
        usage.cost_usd = (
            (usage.input_tokens - read - written) * own.input_price
            + read * (own.cache_read_price if own.HasField("cache_read_price") else own.input_price)
            + written * (own.cache_write_price if own.HasField("cache_write_price") else own.input_price)
            + usage.output_tokens * own.output_price
        ) / 1e6
    elif listed := _listed(base_url(provider.kind, provider.base_url), model):
        vendor, info = listed
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
        usage.cost_usd = float(info.calc_price(counts, vendor).total_price)
