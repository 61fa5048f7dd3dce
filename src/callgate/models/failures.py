"""Classify a provider's errors. The error code decides. The message is matched for providers that have no code."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from callgate.models.payload import as_object, as_text, load
from callgate.models.wire import Item, ModelError

_Kind = Literal["transient", "rejected", "overflow", "stale", "halt"]

MAX_ERROR_BYTES = 2**16
_QUOTA_CODES = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "enforced_spend_limit_reached",
    "contract_spend_limit_reached",
    "billing_error",
}
_PACE_CODES = {
    "rate_limit_exceeded",
    "rate_limit_error",
    "slow_down",
    "ramp_limit_exceeded",
    "schema_compilation_rate_limit_exceeded",
    "throttlingException",
}
_ACCOUNT_CODES = {
    *_QUOTA_CODES,
    *_PACE_CODES,
    "invalid_api_key",
    "authentication_error",
    "permission_error",
    "model_not_found",
    "model_decommissioned",
    "invalid_model",
    "DeploymentNotFound",
}
# Several providers answer 400 to a wrong key, a spent credit or an unknown model.
_ACCOUNT_PATTERN = (
    r"(?i)api.key (is )?(not valid|invalid|expired)|(incorrect|invalid) api.key|credit balance|api usage limits"
    r"|insufficient (balance|credits|funds)|(invalid|unknown) model\b|not a valid model|model identifier is invalid"
    r"|\bmodel:? (\S{1,200} )?(does not exist|not exist|(is |was )?not found)|organization must be verified"
)
_TRANSIENT_CODES = {
    *_PACE_CODES,
    "server_error",
    "server_is_overloaded",
    "service_unavailable_error",
    "overloaded_error",
    "api_error",
    "timeout_error",
    "internalServerException",
}
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "request_too_large"}
_OVERFLOW_PATTERN = (
    r"(?i)maximum context length|maximum model length|context length is only|(prompt|input) is too long"
    r"|exceeds? (the )?(available |model's )?context (size|window|limit|length)"
    r"|context size has been exceeded"
)
_STALE_CODES = {"invalid_encrypted_content", "prefix_mismatch", "prefix_binding_mismatch"}
_STALE_PATTERN = (
    r"(?i)signature.{0,40}thinking|thinking.{0,80}(signature|cannot be modified|prefix|bound to)"
    r"|thought.signature|encrypted.content|parse tool call arguments|item with id .{1,100} not found"
    r"|without its required.{0,20}(reasoning|following)|reasoning_content.{0,60}passed back"
)
_CONTENT_PATTERN = r"(?i)(?<![\w-])(image|file|audio|item|container)s?(?![\w-])"
_ADVICE = {
    401: "Check the API key.",
    402: "The account is out of credit.",
    403: "Check that this key may use this model.",
    404: "Check the model's name and the base URL.",
}


def raise_if_error(body: Any) -> None:
    """Raise `ModelError` if a body or a stream event holds an error. Providers also send errors with HTTP 200."""
    if not isinstance(body, dict):
        raise ModelError("The server's answer is not a model's response. Check the base URL.")
    if body.get("error") or body.get("type") == "error" or body.get("object") == "error":
        raise body_failure(body)


def http_failure(status: int, headers: Mapping[str, str], data: bytes) -> ModelError:
    """Build the error for a response with a status of 300 or more."""
    data = data[:MAX_ERROR_BYTES]
    try:
        body = load(data)
    except ValueError:
        body = {"message": data.decode(errors="backslashreplace")}
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    return body_failure(as_object(body), status, headers)


def body_failure(body: Item, status: int = 0, headers: Mapping[str, str] | None = None) -> ModelError:
    """Build a `ModelError` from a provider's error body, with its kind and advice for the user."""
    headers = headers or {}
    error = as_object(body.get("error")) or body
    provider_message = as_text(error.get("message")) or as_text(body.get("error")) or as_text(body.get("detail"))
    found = (as_object(error.get("details")).get("error_code"), error.get("code"), error.get("type"))
    codes = [code for code in found if isinstance(code, str) and code not in ("", "error")]
    if not status and type(error.get("code")) is int:
        status = error["code"]

    label = ", ".join(([f"HTTP {status}"] if status else []) + codes[:1]) or "no code"
    message = f"The provider answered with an error ({label}). {_advice(status, codes)} {provider_message}"
    kind = _classify(status, set(codes), provider_message[:4000], headers.get("x-should-retry"))
    return ModelError(
        " ".join(message.split()),
        kind,
        retry_after=_retry_after(headers),
        status=status,
        is_about_account=kind not in ("overflow", "stale")
        and _is_about_account(status, codes, provider_message[:4000]),
    )


def _is_about_account(status: int, codes: list[str], provider_message: str) -> bool:
    if status == 404:  # It is the model or the URL, unless it is something that the history holds or refers to.
        return bool(_ACCOUNT_CODES.intersection(codes)) or not re.search(_CONTENT_PATTERN, provider_message)
    return bool(_ACCOUNT_CODES.intersection(codes) or re.search(_ACCOUNT_PATTERN, provider_message))


def _advice(status: int, codes: list[str]) -> str:
    if _QUOTA_CODES.intersection(codes):
        return "The account's quota or credit is spent."
    if "misalignment_policy_violation" in codes:
        return "It ordered this conversation stopped."
    if 300 <= status < 400:
        return "Redirects are not followed: set the base URL to the final address."
    return _ADVICE.get(status, "")


def _classify(status: int, codes: set[str], provider_message: str, should_retry: str | None) -> _Kind:
    if "misalignment_policy_violation" in codes:
        return "halt"
    if codes & _QUOTA_CODES:
        return "rejected"
    if status not in (401, 403, 429):
        if status == 413 or codes & _OVERFLOW_CODES or re.search(_OVERFLOW_PATTERN, provider_message):
            return "overflow"
        if codes & _STALE_CODES or re.search(_STALE_PATTERN, provider_message):
            return "stale"
    if should_retry in ("true", "false"):
        is_transient = should_retry == "true"
    elif status:
        is_transient = status in (408, 409, 429) or status >= 500
    else:
        is_transient = bool(codes & _TRANSIENT_CODES)
    return "transient" if is_transient else "rejected"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the server asks us to wait, or None if it doesn't say."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    if date := headers.get("retry-after"):
        try:
            return max(parsedate_to_datetime(date).timestamp() - time.time(), 0.0)
        except (ValueError, OverflowError):
            pass
    return None
