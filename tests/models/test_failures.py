import pytest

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
