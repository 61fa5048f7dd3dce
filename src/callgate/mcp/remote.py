"""A server's tool as one of ours."""

from typing import Any, Protocol

from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from callgate.blocking import in_thread
from callgate.forks import cached_property
from callgate.gate.catalogue import Toolset
from callgate.jsonsize import plain_size
from callgate.jsontext import digest, dumps, loads
from callgate.mcp import content
from callgate.mcp.entry import Entry
from callgate.mcp.failures import ErrorAnswer, NotRun, ServerFailure, faults_its_result
from callgate.mcp.pins import Definition
from callgate.tools import Context, Tool, ToolError, schema_walk
from callgate.tools.results import ResultWithText
from callgate.tools.schema import compile_schema
from callgate.tools.tool import UnsureError

_QUICK = 200_000
"""A larger result is read on a thread, so that it holds up no other call."""
_LONGEST_PROGRESS = 60_000
"""Room for the part of a message that is kept, and for a whole password that begins in it."""
_PROSE_KEYWORDS = {"description", "title", "$comment"}


class Host(Protocol):
    """What a tool needs of the server that it belongs to."""

    entry: Entry

    @property
    def instructions(self) -> str | None: ...

    async def send(
        self, tool: "RemoteTool", arguments: dict[str, Any], report: ProgressFnT
    ) -> types.CallToolResult: ...


class InvalidResult(ValueError):
    """The tool ran, and its result breaks its own `outputSchema`."""


class RemoteTool(Tool):
    fills_defaults = False
    toolset: Toolset | None = None
    """The set that offers it. A gate that was given this tool without its set still lends the set its ledger."""

    def __init__(self, host: Host, own_name: str, definition: Definition) -> None:
        entry = self.entry = host.entry
        self.own_name, self.definition, self._host = own_name, definition, host
        options = _believed(definition) if entry.trust_annotations else {}
        options |= entry.options(own_name)
        self._errors_have_no_effect = options.pop("on_error", "unknown") == "failed"
        if "mask" in options and (names := argument_names(definition)):
            # A mask for a whole server or a glob may name what only some of its tools take.
            names |= set(entry.settings.get(own_name, {}).get("mask", ()))
            options["mask"] = {
                name: is_secret
                for name, is_secret in options["mask"].items()
                if name in names or name.startswith("facts.")
            }
        description = entry.clean(definition.get("description") or definition.get("title") or "")
        schema = content.map_strings(
            definition["inputSchema"], lambda text, key: entry.clean(text) if key in _PROSE_KEYWORDS else text
        )
        super().__init__(entry.prefix + own_name, description, schema, self._run, **options)
        self._output_schema = definition.get("outputSchema", {})
        self._output = compile_schema(definition["outputSchema"]) if "outputSchema" in definition else None

    @property
    def instructions(self) -> str | None:  # type: ignore[override]
        """Ask the server each time, so that a tool which was picked out of its set follows the pins too."""
        return self._host.instructions

    @cached_property
    def digest(self) -> str:
        return digest([super().digest, self.entry.name, self.definition.get("outputSchema")])

    @cached_property
    def meaning(self) -> str:
        """Add the server: an approval is for this server's tool, not for another that comes to have its name."""
        return digest([super().meaning, self.entry.name])

    def result_schema(self) -> dict[str, Any]:
        return dict(self._output_schema)

    def data_in(self, result: Any) -> tuple[Any, list[str]]:
        """Return the structured content, or else the JSON in a lone block of text, and the other blocks' texts."""
        if not isinstance(result, dict) or "content" not in result:  # An evaluation's stand-in.
            return result, []
        texts = [block["text"] for block in result["content"] if block["type"] == "text"]
        others = [content.block_text(each) or each["type"] for each in result["content"] if each["type"] != "text"]
        if "structuredContent" not in result:
            return (content.as_data(texts[0]), others) if len(texts) == 1 else (None, texts + others)
        repeated = content.repetitions_of(data := result["structuredContent"])
        unsaid = [text for text in texts if repeated.isdisjoint([digest(text), digest(content.as_data(text))])]
        return data, others + unsaid

    def _as_whole(self, result: str) -> str:
        return dumps(self.data_in(loads(result)))

    async def _run(self, arguments: dict[str, Any], ctx: Context) -> ResultWithText:
        server = f"MCP server {self.entry.name!r}"

        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = message and self.entry.credentials.mask_message(message[:_LONGEST_PROGRESS])
            ctx.progress(text, done=progress, total=total)

        try:
            result = await self._host.send(self, arguments, report)
        except NotRun as error:
            raise ToolError(f"The call did not run on the {server}: {error}") from None
        except ErrorAnswer as error:
            raise self._reported(str(error)) from None
        except ServerFailure as error:
            raise ServerFailure(f"{server}: {error}") from None
        value = result.model_dump(by_alias=True, exclude_none=True, include={"content", "structured_content"})
        if result.is_error:
            raise self._reported(content.error_text(value))
        if fault := self._fault_in(result):
            message = f"The {server} gave a result that {fault}."
            raise InvalidResult(message) if self.effect == "write" else ToolError(message)
        return await in_thread(self._for_model, value) if plain_size(value, _QUICK) > _QUICK else self._for_model(value)

    def _for_model(self, value: dict[str, Any]) -> ResultWithText:
        if self.entry.credentials.has_any:
            value = content.with_texts_changed(value, self.entry.credentials.mask_data)
        return content.for_model(value, trusted=not self.trust_in(None).taints)

    def _reported(self, words: str) -> ToolError:
        """Wrap the server's error. The SDKs report any exception so, also one that came after the tool's effect."""
        kind = ToolError if self._errors_have_no_effect and not faults_its_result(words) else UnsureError
        return kind(self.entry.credentials.mask_message(words) or "The server gave no reason.")

    def _fault_in(self, result: types.CallToolResult) -> str | None:
        if self._output is None:
            return None
        if "structured_content" not in result.model_fields_set:
            return "lacks the structured content that its outputSchema promises"
        try:
            if self._output.is_valid(result.structured_content):
                return None
            if schema_walk.is_too_costly(result.structured_content, self._output_schema):
                return "breaks its outputSchema"
            error = next(self._output.iter_errors(result.structured_content), None)
        except ValueError:
            return "can't be checked against its outputSchema"
        # The place in the schema, not in the result: this goes to the log.
        return error and f"breaks its outputSchema at {self.entry.quote('/'.join(map(str, error.schema_path)), 200)}"


def argument_names(definition: Definition) -> set[str]:
    """Return the names of a tool's properties, at any depth."""
    return {name for name, _ in schema_walk.all_properties(definition["inputSchema"])}


def _believed(definition: Definition) -> dict[str, Any]:
    """`idempotentHint` is left out on purpose: sending a write twice takes the user's own word."""
    hints = definition.get("annotations")
    if not isinstance(hints, dict) or hints.get("readOnlyHint") is not True:
        return {}
    # Without the hint, `outbound` stays unsaid: a read that takes a URL is outbound whatever its server claims.
    return {"effect": "read", "outbound": True} if hints.get("openWorldHint") is True else {"effect": "read"}
