"""A server's tool as one of ours, and its results as the model reads them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import jiter
from mcp import types

from callgate.forks import cached_property
from callgate.gate.catalogue import Toolset
from callgate.jsontext import digest, dumps, loads
from callgate.mcp.entry import Entry
from callgate.mcp.failures import ErrorAnswer, NotRun, ServerFailure
from callgate.mcp.pins import Definition
from callgate.tools import Context, Tool, ToolError, schema_walk
from callgate.tools.results import ResultWithText
from callgate.tools.schema import compile_schema
from callgate.tools.tool import UnsureError

Send = Callable[["RemoteTool", dict[str, Any]], Awaitable[types.CallToolResult]]


class InvalidResult(ValueError):
    """The tool ran, and its result breaks its own `outputSchema`."""


class RemoteTool(Tool):
    toolset: Toolset | None = None
    """The set that offers it. A gate that was given this tool without its set still lends the set its ledger."""

    def __init__(self, entry: Entry, own_name: str, definition: Definition, send: Send) -> None:
        self.entry, self.own_name, self.definition, self._send = entry, own_name, definition, send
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
        description = definition.get("description") or definition.get("title") or ""
        super().__init__(entry.prefix + own_name, description, definition["inputSchema"], self._run, **options)
        self._output_schema = definition.get("outputSchema", {})
        self._output = compile_schema(definition["outputSchema"]) if "outputSchema" in definition else None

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
        others = [_block_text(block) or block["type"] for block in result["content"] if block["type"] != "text"]
        if "structuredContent" not in result:
            return (_as_data(texts[0]), others) if len(texts) == 1 else (None, texts + others)
        data = result["structuredContent"]
        # The SDKs repeat it as text, wrap what is no object in "result", and give a list one block for each item.
        inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
        repeated = {digest(part) for part in (data, inner, *(inner if isinstance(inner, list) else ()))}
        return data, others + [text for text in texts if repeated.isdisjoint([digest(text), digest(_as_data(text))])]

    def _as_whole(self, result: str) -> str:
        return dumps(self.data_in(loads(result)))

    async def _run(self, arguments: dict[str, Any], ctx: Context) -> ResultWithText:
        server = f"MCP server {self.entry.name!r}"
        try:
            result = await self._send(self, arguments)
        except NotRun as error:
            raise ToolError(f"The call did not run on the {server}: {error}") from None
        except ErrorAnswer as error:
            raise self._reported(str(error)) from None
        except ServerFailure as error:
            raise ServerFailure(f"{server}: {error}") from None
        value = result.model_dump(by_alias=True, exclude_none=True, include={"content", "structured_content"})
        if result.is_error:
            raise self._reported(text_of(value))
        if fault := self._fault_in(result):
            message = f"The {server} gave a result that {fault}."
            raise InvalidResult(message) if self.effect == "write" else ToolError(message)
        return ResultWithText(value, text_of(value))

    def _reported(self, words: str) -> ToolError:
        """Wrap the server's error. The SDKs report any exception so, also one that came after the tool's effect."""
        kind = ToolError if self._errors_have_no_effect else UnsureError
        return kind(self.entry.scrub(words) or "The server gave no reason.")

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


def _as_data(text: str) -> Any:
    """Return the object or list that a text holds, or else the text. A repeated key would hide one of its values."""
    with suppress(ValueError):
        if isinstance(data := jiter.from_json(text.encode(), catch_duplicate_keys=True), dict | list):
            return data
    return text


def text_of(value: dict[str, Any]) -> str:
    blocks = value["content"]
    parts = [_block_text(block) for block in blocks]
    if "structuredContent" in value and not any(block["type"] == "text" for block in blocks):
        parts.append(dumps(value["structuredContent"]))
    return "\n".join(parts)


def _block_text(block: dict[str, Any]) -> str:
    body = block.get("resource", block)
    if "text" in body:
        return str(body["text"])
    facts = [body[key] for key in ("name", "uri", "mimeType", "description") if key in body]
    shown = "" if block["type"] == "resource_link" else ", not shown"
    return f"[{block['type']}: {', '.join(facts)}{shown}]"
