"""The API's bodies. Those that go out are `as_dict()` forms, described here for the OpenAPI document."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from callgate.jsontext import dumps

Name = Annotated[str, Field(min_length=1, max_length=200)]
Roles = Annotated[list[Name], Field(max_length=200)]


class Json(Response):
    """Unlike the framework's own, it can carry whatever a model sent, a lone surrogate too."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


class _In(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class UserIn(_In):
    """Who is acting. Any other member is an attribute, such as `email` or `ip`."""

    model_config = ConfigDict(extra="allow")

    id: Name
    roles: Roles = []
    tenant: Name | None = None


class Person(_In):
    id: Name
    roles: Roles | None = None
    tenant: Name | None = None


class RunIn(_In):
    message: str | list[dict[str, Any]] = Field(description="Text, or the provider's own content parts.")
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, a new one starts.")
    tool_choice: Name | None = None
    stream: bool = Field(
        default=False, description="Answer with server-sent events, as `Accept: text/event-stream` does."
    )
    wait: bool = Field(default=True, description="With false, answer as soon as the run has started.")


class CallIn(_In):
    tool: str
    arguments: Any = Field(default={}, description="An object, or the JSON text that the model wrote.")
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, the user's standing one.")
    run_id: Name | None = Field(default=None, description="The run of an earlier call, to count this one in it.")


class ReplyIn(_In):
    response: dict[str, Any] = Field(description="A whole Responses, Chat Completions or Anthropic Messages response.")
    user: UserIn | Name
    conversation: Name
    run_id: Name | None = None


class Untrusted(_In):
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, the user's standing one.")
    source: Name = Field(default="the application", description="What approvers are told that the model had read.")


class Withdrawal(_In):
    reason: str | None = Field(default=None, max_length=2000)


class Answer(Withdrawal):
    by: Person | Name | None = Field(default=None, description="Who answers, for a key with the scope `delegate`.")


class Finding(Answer):
    happened: bool


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str


class Ask(BaseModel):
    rule: str
    reason: str
    approvers: list[str]
    self_approval: bool
    expires: float


class Call(BaseModel):
    id: str
    tool: str
    arguments: Any = Field(description="Less secrets.")
    state: str
    stage: str
    reason: str | None
    rule: str | None
    result: Any
    output: str = Field(description="The text that the model gets.")
    run_id: str
    conversation: str
    user: str
    tenant: str | None
    step: int
    asks: list[Ask]
    approver: str | None
    repeats: str | None
    untrusted: str | None
    created_at: datetime
    expires_at: datetime | None
    seconds: float | None


class Run(BaseModel):
    id: str
    status: Literal["running", "waiting", "done", "stopped", "failed"]
    reason: str | None
    text: str
    calls: list[Call]
    waiting: list[Call]
    usage: dict[str, int]
    conversation: str
    user: str
    tenant: str | None
    steps: int
    seconds: float
    created_at: datetime


class Handled(BaseModel):
    items: list[dict[str, Any]] = Field(description="The reply and its calls' results, to append to the history.")
    calls: list[Call]
    waiting: list[Call]
    text: str
    run_id: str


class Calls(BaseModel):
    calls: list[Call]


class Tools(BaseModel):
    tools: list[dict[str, Any]]


class Messages(BaseModel):
    messages: list[dict[str, Any]]


class Events(BaseModel):
    events: list[dict[str, Any]]
