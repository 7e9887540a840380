"""Sorts a provider's errors by what can be done about them."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

import httpx2

from coterie import vendors
from coterie_runner.providers.interface import Fault, ModelError

_OVERFLOW = re.compile(
    "|".join(
        (
            r"context[_ ](length|window)[_ ]exceeded",  # OpenAI's code
            r"maximum (context|prompt|model) length",  # OpenAI, vLLM, DeepSeek, Mistral, OpenRouter, xAI
            r"(prompt|input) (is )?too long",  # Anthropic, Bedrock, Ollama
            r"(exceed\w*|greater than|longer than) .{0,30}context[_ ](size|window|limit|length)",  # llama.cpp, SGLang
            r"context (window exceeds|size has been exceeded)",  # MiniMax, llama.cpp
            r"input token count.{0,40}exceeds",  # Gemini
            r"reduce the length of the messages",  # Groq
            r"exceeded model token limit",  # Moonshot
            r"request_too_large",  # Anthropic
        )
    ),
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient_quota|billing_error|credit balance is too low")
# An error inside a stream has no status of its own, but often names one, or a type that stands for one.
_CODE = re.compile(r'"code":\s*"?([45]\d\d)\b')
_REFUSED = re.compile(r"(invalid_request|authentication|permission|not_found)_error")


def refused(response: httpx2.Response) -> ModelError:
    """For a status other than success."""
    status, body = response.status_code, response.text
    if response.has_redirect_location:
        return ModelError(Fault.PERMANENT, f"HTTP {status}: the base URL redirects to {response.headers['location']}")
    return ModelError(_fault(status, body), vendors.describe(response), retry_after=_retry_after(response.headers))


def reported(error: bytes) -> ModelError:
    """For an error that follows status 200."""
    body = error.decode(errors="replace")
    code = _CODE.search(body)
    status = int(code[1]) if code else 400 if _REFUSED.search(body) else 500
    return ModelError(_fault(status, body), f"the answer broke off with an error: {vendors.complaint(body)}")


def _fault(status: int, body: str) -> Fault:
    if _NO_CREDIT.search(body):
        return Fault.PERMANENT
    if status == 429:
        # OpenAI's words for one request that is over the whole allowance of a minute. Waiting cannot help it.
        return Fault.OVERFLOW if "Request too large" in body else Fault.TRANSIENT
    if status == 413 or _OVERFLOW.search(body):
        return Fault.OVERFLOW
    return Fault.TRANSIENT if status in (408, 409, 425) or (status >= 500 and status != 501) else Fault.PERMANENT


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) / per_second
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            return seconds
    date = parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, mktime_tz(date) - time.time()) if date and date[0] <= 9999 else None
