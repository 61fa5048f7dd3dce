"""The API's bodies. `Call` and `Run` describe their own JSON forms."""

from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from starlette.responses import Response

from callgate.files import MEDIA_TYPES
from callgate.gate import Call
from callgate.jsontext import dumps
from callgate.tables import must_be
from callgate.tools.progress import Progress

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


class FileIn(_In):
    """An image or a PDF in a message."""

    type: Literal["file"] = "file"
    media_type: str = Field(max_length=200, description=f"One of {', '.join(dict.fromkeys(MEDIA_TYPES.values()))}.")
    data: str = Field(min_length=1, description="The file's bytes.", json_schema_extra={"contentEncoding": "base64"})
    name: str | None = Field(default=None, max_length=255)


# Without `fail_fast`, a million wrong parts would take minutes to describe.
Parts = Annotated[list[str | FileIn | dict[str, Any]], Field(fail_fast=True, max_length=10_000)]
_MESSAGE_FORMS = "Input should be text, or a list of up to 10,000 texts, files and content parts"


class _ForAgent(_In):
    agent: Name | None = Field(default=None, description="Which agent, or whose gate, in a service that has several.")

    def as_asked(self) -> dict[str, Any]:
        """Return what tells this request from others with its Idempotency-Key, as the ledger has always stored it."""
        return self.model_dump(exclude=self._left_out() | (set() if self.agent else {"agent"}))

    def _left_out(self) -> set[str]:
        return set()


class RunIn(_ForAgent):
    message: Annotated[str | Parts, must_be(_MESSAGE_FORMS)] = Field(
        description="Text, or a list of texts, files and the provider's own content parts."
    )
    files_trusted: bool = Field(
        default=False, description="Your application made all of the files, so they don't mark the conversation."
    )
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, a new one starts.")
    tool_choice: Name | None = None
    stream: bool = Field(
        default=False, description="Answer with server-sent events, as `Accept: text/event-stream` does."
    )
    wait: bool = Field(default=True, description="With false, answer as soon as the run has started.")

    def _left_out(self) -> set[str]:
        return {"stream", "wait"} | (set() if self.files_trusted else {"files_trusted"})


class CallIn(_ForAgent):
    tool: str
    arguments: Any = Field(default={}, description="An object, or the JSON text that the model wrote.")
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, the user's standing one.")
    run_id: Name | None = Field(default=None, description="The run of an earlier call, to count this one in it.")


class ReplyIn(_ForAgent):
    response: dict[str, Any] = Field(description="A whole Responses, Chat Completions or Anthropic Messages response.")
    user: UserIn | Name
    conversation: Name
    run_id: Name | None = None


class Untrusted(_In):
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, the user's standing one.")
    source: Name = Field(default="the application", description="What approvers are told that the model had read.")


class Said(_In):
    text: str = Field(description="What the user typed, without any text from outside.")
    user: UserIn | Name
    conversation: Name | None = Field(default=None, description="With none, the user's standing one.")


class Withdrawal(_In):
    reason: str | None = Field(default=None, max_length=2000)

    def as_asked(self) -> dict[str, Any]:
        """Return what tells this request from others with its Idempotency-Key, as the ledger has always stored it."""
        members = self.model_dump(mode="json")
        return {name: value for name, value in members.items() if value is not None or name in ("reason", "by")}


class Answer(Withdrawal):
    by: Person | Name | None = Field(default=None, description="Who answers, for a key with the scope `delegate`.")


class ApprovalIn(Answer):
    by: Person | Name | None = Field(
        default=None,
        description="Who answers, for a key with the scope `delegate`. For a `run` key, the user who confirms.",
    )
    arguments: dict[str, Any] | None = Field(
        default=None, description="Arguments to change. The others stay, and the answer is a new call."
    )
    asked_at: AwareDatetime | None = Field(
        default=None, strict=False, description="That of the call as it was shown. If it has asked again since, 409."
    )


class Rejection(Answer):
    note: str | None = Field(default=None, max_length=2000, description="For the audit log alone.")


class Finding(Answer):
    happened: bool


class Result(_In):
    result: Any = Field(description="Any JSON value. The model gets it as if the tool had returned it.")


class Failure(_In):
    reason: str = Field(description="Why the work did not happen. The model is told this.")


class ProgressIn(_In):
    message: str | None = None
    done: float | None = None
    total: float | None = None


class Receipt(BaseModel):
    """What the system that does a call's work is shown of that call."""

    id: str
    tool: str
    state: str
    reference: str | None
    progress: Progress | None
    expires_at: AwareDatetime | None = Field(description="When its time is up, while it is deferred.")


class UnpauseIn(_In):
    tools: Annotated[list[Name], Field(min_length=1, max_length=200)] | Name = Field(description="Names or globs.")
    by: Person | Name | None = Field(default=None, description="Who acts, for a key with the scope `delegate`.")

    @property
    def names(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else self.tools


class PauseIn(UnpauseIn):
    reason: str | None = Field(default=None, max_length=2000, description="The model is told this.")


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str
    calls: list[str] = Field(default=[], description="The writes that had run when the ledger failed.")
    run_id: str | None = Field(default=None, description="The run that had started when the ledger failed.")


class Handled(BaseModel):
    """What the gate made of one reply."""

    items: list[dict[str, Any]] = Field(description="The reply and its calls' results, to append to the history.")
    calls: list[Call]
    text: str
    run_id: str
    waiting: list[Call]
    deferred: list[Call]


class Calls(BaseModel):
    calls: list[Call]


class Pause(BaseModel):
    tools: str = Field(description="A name or a glob.")
    tenant: str | None
    all_tenants: bool
    by: str
    reason: str | None
    created_at: AwareDatetime


class Pauses(BaseModel):
    pauses: list[Pause]


class Tools(BaseModel):
    tools: list[dict[str, Any]]


class Messages(BaseModel):
    messages: list[dict[str, Any]]


class Events(BaseModel):
    events: list[dict[str, Any]]
