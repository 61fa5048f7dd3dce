import json

import pytest

from callgate import Agent, Budget, Gate
from callgate.models import ModelError
from callgate.models.wire import Request
from callgate.testing import ScriptedModel, http_error

HELLO = Request(None, b"", [b'{"role":"user","content":"Hello."}'])


async def failure(*error, **options):
    with pytest.raises(ModelError) as raised:
        await ScriptedModel(http_error(*error, **options)).request(HELLO)
    return raised.value


@pytest.mark.parametrize(
    ("status", "message", "code", "expected"),
    [
        (401, "No.", None, True),
        (402, "No.", None, True),
        (403, "No.", None, True),
        (429, "No.", None, True),
        (404, "model: gpt-image-9", None, True),
        (400, "No.", "model_not_found", True),
        (400, "No.", "insufficient_quota", True),
        (400, "API key not valid. Please pass a valid API key.", None, True),
        (400, "Your credit balance is too low to access the Anthropic API.", None, True),
        (400, "a/b is not a valid model ID", None, True),
        (400, "The requested model 'x' does not exist.", None, True),
        (400, "messages.3: unknown field", None, False),
        (404, "No endpoints found that support image input", None, False),
        (404, "Item with id 'rs_1' not found.", None, False),
        (413, "Request too large for model", "rate_limit_exceeded", False),
        (500, "No.", None, False),
    ],
)
async def test_an_error_tells_whether_it_is_about_the_account(status, message, code, expected):
    assert (await failure(status, message, code=code)).is_about_account is expected


def relayed(raw, status=400):
    """An error as OpenRouter passes it on."""
    return {"error": {"code": status, "message": "Provider returned error", "metadata": {"raw": raw}}}


@pytest.mark.parametrize(
    "words",
    [
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "Trying to keep the first 9000 tokens when context overflows. The model has a context length of only 4096.",
        "Please reduce the length of the messages or completion.",
        "The input (40000 tokens) is longer than the model's context length (32768 tokens).",
        "prompt token count of 140000 exceeds the limit of 128000",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Your request exceeded model token limit: 262144",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 30720]",
        "prompt too long; exceeded max context length by 9 tokens",
        "Prompt exceeds max length",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
        "Input length 9000 exceeds the maximum allowed input length of 8192 tokens",
        "The input token count is 40000 but model only supports up to 32768.",
        "Request payload size exceeds the limit: 20971520 bytes.",
        "Invalid 'messages': array too long. Expected an array with maximum length 2048.",
        "Cannot truncate prompt with n_keep (9000) >= n_ctx (4096)",
        "max_tokens must be at least 1, got -512.",
    ],
)
async def test_an_overflow_is_known_in_any_providers_words_and_wrapping(words):
    inner = {"error": {"message": words}}
    for body in (
        words,
        {"error": words},
        {"errors": [inner["error"]]},
        *map(relayed, (words, inner, json.dumps([inner]))),
    ):
        error = await failure(400, body)
        assert (error.kind, words in str(error)) == ("overflow", True)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, "Too many tokens, please wait before trying again.", "transient"),
        (200, {"error": {"code": "throttlingException", "message": "Too many tokens."}}, "transient"),
        (200, {"error": {"status_code": 503, "message": "Over capacity."}}, "transient"),
        (200, {"error": {"code": "502", "message": "Bad gateway."}}, "transient"),
        (200, {"error": {"code": 1214, "message": "Wrong parameter."}}, "rejected"),
        (402, "Prompt tokens limit exceeded: 64128 > 6964. Upgrade to a paid account.", "rejected"),
        (400, "Input tokens exceed your monthly quota.", "rejected"),
        (400, "Invalid schema for function 'f': total length of enum values exceeds 15000.", "rejected"),
        (503, {"error": {"message": "Over capacity.", "failed_generation": None}}, "transient"),
        (400, "Invalid 'tools': array too long. Expected an array with maximum length 128.", "rejected"),
        (400, "max_tokens: 99999 > 64000, which is the maximum allowed number of output tokens", "rejected"),
        (400, "messages.0.content.1.image: image exceeds 5 MB maximum", "rejected"),
        (400, relayed('{"error": {"code": "context_length_exceeded"}}'), "overflow"),
        (429, "Request too large for a-model on tokens per min (TPM): Limit 30000, Requested 30601.", "overflow"),
        (400, relayed('{"error": {"code": "invalid_encrypted_content"}}'), "stale"),
    ],
)
async def test_an_error_has_the_kind_of_its_cause(status, body, kind):
    assert (await failure(status, body)).kind == kind


async def test_a_list_of_faults_is_shown_without_the_input_that_it_quotes():
    faults = [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted", "input": "private"}]
    for body in ({"detail": faults}, {"object": "error", "message": {"detail": faults}}):
        message = str(await failure(422, body))
        assert '"seed"]: Extra inputs' in message and "private" not in message


@pytest.mark.parametrize(
    ("delay", "seconds"), [("34s", 34), ("1.5s", 1.5), ({"seconds": "2", "nanos": 5 * 10**8}, 2.5), ("soon", None)]
)
async def test_the_wait_in_geminis_body_is_read(delay, seconds):
    details = [{"@type": "google.rpc.QuotaFailure"}, {"@type": "google.rpc.RetryInfo", "retryDelay": delay}]
    body = {"error": {"code": 429, "message": "Slow down.", "details": details}}
    assert (await failure(429, body)).retry_after == seconds
    assert (await failure(429, relayed(json.dumps([body]), 429))).retry_after == seconds
    assert (await failure(429, body, headers={"Retry-After": "7"})).retry_after == 7


async def test_a_bad_generation_is_known_where_a_gateway_has_dropped_its_code():
    bad = http_error(400, "Upstream error: Tool call validation failed: missing properties: 'name'")
    assert (await ScriptedModel(bad).request(HELLO)).stop == "discard"


async def test_a_bad_generation_is_asked_for_again_within_the_budget_of_failures():
    bad = http_error(400, "The call's arguments say: prompt is too long.", code="tool_use_failed")
    gate = Gate([], ledger="sqlite://")
    assert (await Agent(ScriptedModel(bad, bad, "Hi."), gate).run("Hello.", user="u")).text == "Hi."
    model = ScriptedModel(bad, repeat=True)
    run = await Agent(model, gate, budget=Budget(failures=3)).run("Hello.", user="u")
    assert (run.status, len(model.requests)) == ("stopped", 3)
    gate.close()
