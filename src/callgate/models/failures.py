"""Classify a provider's errors. The error code decides. The message is matched for providers that have no code."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from callgate.models.error_body import parse_error, read_error, wait_in_headers
from callgate.models.wire import Item, ModelError

_Kind = Literal["transient", "rejected", "overflow", "stale", "halt"]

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
_GENERATION_CODES = {"tool_use_failed", "json_validate_failed", "output_parse_failed"}
_GENERATION_PATTERN = (
    r"(?i)^error parsing tool call|model produced invalid sequence|tool call validation failed|'failed_generation'"
)
_OVERFLOW_CODES = {
    "context_length_exceeded",
    "context_window_exceeded",
    "model_context_window_exceeded",
    "exceed_context_size_error",
    "model_max_prompt_tokens_exceeded",
    "request_too_large",
}
_PAST = r"(exceed(s|ed|ing)?|(greater|longer|larger|more) than)"
_CONTEXT = r"context[ _](size|window|limit|length)"
_OVERFLOW_PATTERN = "(?i)" + "|".join((
    r"maximum (context|model|prompt) length|context length (is|of) only|context overflow",
    rf"{_PAST} [^.]{{0,40}}({_CONTEXT}|(input|prompt) (length|tokens? limit)|model token limit|max_model_len)",
    rf"{_CONTEXT}[ _](has been |is |was )?exceed|configured context size",
    rf"\b(input|prompt)( tokens?| length)\b[^.]{{0,60}}({_PAST}|only supports)|\bprompt {_PAST}",
    r"\b(prompt|input|conversation) (is |was )?too (long|large)|too many (input |prompt )?tokens",
    r"too many total text bytes|request payload size exceeds",
    r"reduce the length of the (messages|prompt)|range of input length|`inputs` (tokens|must have less than)",
    r"total (message )?(tokens?|size|length)[^.]{0,60}exceed",
    r"'(messages|input)': array too long|n_keep\b.{0,30}n_ctx|max_tokens must be at least 1, got -",
))  # fmt: skip
# The same words are used of the pace, the account and a tool's schema, which a shorter history would not mend.
_NO_OVERFLOW_PATTERN = r"(?i)rate.limit|please wait|per (minute|day)|quota|invalid schema|\benum\b"
_STALE_CODES = {"invalid_encrypted_content", "prefix_mismatch", "prefix_binding_mismatch"}
_STALE_PATTERN = (
    r"(?i)signature.{0,40}thinking|thinking.{0,80}(signature|cannot be modified|prefix|bound to)"
    r"|thought.signature|encrypted.content|parse tool call arguments|item with id .{1,100} not found"
    r"|without its required.{0,20}reasoning|reasoning_content.{0,60}passed back"
)
_CONTENT_PATTERN = r"(?i)(?<![\w-])(image|file|audio|item|container)s?(?![\w-])"
_ADVICE = {
    401: "Check the API key.",
    402: "The account is out of credit.",
    403: "Check that this key may use this model.",
    404: "Check the model's name and the base URL.",
}


class BadGeneration(ModelError):
    """The provider refused what its own model wrote, such as a call that doesn't fit. The request was sound."""


def raise_if_error(body: Any) -> None:
    """Raise `ModelError` if a body or a stream event holds an error. Providers also send errors with HTTP 200."""
    if not isinstance(body, dict):
        raise ModelError("The server's answer is not a model's response. Check the base URL.")
    if body.get("error") or body.get("type") == "error" or body.get("object") == "error":
        raise body_failure(body)


def http_failure(status: int, headers: Mapping[str, str], data: bytes) -> ModelError:
    """Build the error for a response with a status of 300 or more."""
    return body_failure(parse_error(data), status, headers)


def body_failure(body: Item, status: int = 0, headers: Mapping[str, str] | None = None) -> ModelError:
    """Build a `ModelError` from a provider's error body, with its kind and advice for the user."""
    headers, error = headers or {}, read_error(body)
    status, codes, words = status or error.status, error.codes, error.message[:4000]
    label = ", ".join(([f"HTTP {status}"] if status else []) + codes[:1]) or "no code"
    message = f"The provider answered with an error ({label}). {_advice(status, codes)} {error.message}"
    message = " ".join(message.split())
    if error.has_failed_generation or _GENERATION_CODES.intersection(codes) or re.search(_GENERATION_PATTERN, words):
        return BadGeneration(message, status=status)
    kind = _classify(status, set(codes), words, headers.get("x-should-retry"))
    wait = wait_in_headers(headers)
    return ModelError(
        message,
        kind,
        retry_after=error.retry_after if wait is None else wait,
        status=status,
        is_about_account=kind not in ("overflow", "stale") and _is_about_account(status, codes, words),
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


def _says_overflow(provider_message: str) -> bool:
    has_other_cause = re.search(_NO_OVERFLOW_PATTERN, provider_message)
    return not has_other_cause and bool(re.search(_OVERFLOW_PATTERN, provider_message))


def _classify(status: int, codes: set[str], provider_message: str, should_retry: str | None) -> _Kind:
    if "misalignment_policy_violation" in codes:
        return "halt"
    if codes & _QUOTA_CODES:
        return "rejected"
    if status == 429 and provider_message.startswith("Request too large"):  # No wait helps a request past the limit.
        return "overflow"
    # A limit on tokens a minute can read like an overflow. With 413, one request is past it, and must be shortened.
    if status == 413 or not (status in (401, 402, 403, 429) or codes & _PACE_CODES):
        if status == 413 or codes & _OVERFLOW_CODES or _says_overflow(provider_message):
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
