"""A policy's entries, held against the schemas of the tools that they cover."""

from collections.abc import Iterator, Sequence
from typing import Any

from callgate.gate.likeness import PROSE_NAMES
from callgate.policy import Limit, Policy, Quota, Rule
from callgate.policy.expression import Expression
from callgate.policy.faults import KnownTools, find_faults
from callgate.policy.syntax import ARGS, Node
from callgate.review.findings import Finding
from callgate.tools import Tool, schema_walk
from callgate.tools.schema_walk import Json
from callgate.tools.secret_names import words_of

_FACTS = Node("variable", "facts")
_PROSE_NAMES = PROSE_NAMES | {"summary", "content", "details", "explanation", "feedback", "instructions", "query"}
_LONG, _LONG_IDENTIFIERS = 500, ("url", "uri", "link", "path", "id", "key", "token")


def review_policy(policy: Policy, known: KnownTools) -> Iterator[Finding]:
    faults = list(find_faults(policy, known))
    for entry, code, message in faults:
        # A message that starts with a name keeps that name's spelling.
        is_sentence = message.startswith(("no tool ", "none of ", "it "))
        yield Finding(code, entry.name, message[0].upper() + message[1:] if is_sentence else message)
    faulty = {fault.entry for fault in faults}
    for entry, tools in policy.coverage(known.tools).items():
        for expression in entry.expressions if entry not in faulty else ():
            yield from _absent_values(entry, expression, tools)
        if isinstance(entry, Rule):
            exposed = [tool for tool in tools if tool.effect == "write" or tool.outbound]
            yield from _free_text(entry, exposed) if entry.is_grounded else _after_untrusted(entry, exposed)
    yield from _review_quotas(policy.quotas)


def _review_quotas(quotas: Sequence[Quota]) -> Iterator[Finding]:
    for position, quota in enumerate(quotas):
        # Of two equal quotas, only the later is reported.
        others = [*quotas[:position], *(each for each in quotas[position:] if not quota.is_spent_with(each))]
        if tighter := next((each for each in others if each.is_spent_with(quota)), None):
            message = f"It allows {quota.describe()}, and adds nothing to {tighter.name}: {tighter.describe()}."
            yield Finding("overridden-quota", quota.name, message)
        elif quota.window is None and quota.tokens:
            yield Finding("no-window", quota.name, f"It allows {quota.describe()}. Once spent, it stays spent.")


def _absent_values(entry: Rule | Limit, expression: Expression, tools: Sequence[Tool]) -> Iterator[Finding]:
    nodes = list(expression.tree.walk()) if expression.tree else []
    if any(map(_is_general_guard, nodes)):
        return
    if expression.names_facts and not any(node.kind == "has" and node.children[0] == _FACTS for node in nodes):
        if lacking := [tool.name for tool in tools if not tool.facts]:
            message = f"It names facts, and {lacking[0]} has none. The expression then fails, which denies its calls."
            yield Finding("absent-facts", entry.name, message)
    for name in sorted(expression.arguments() - {node.argument() for node in nodes if node.kind == "has"}):
        if lacking := [tool.name for tool in tools if not _always_has(tool, name)]:
            message = f"A call of {lacking[0]} can come without {name!r}. The expression then fails, which denies it."
            yield Finding("absent-argument", entry.name, message)


def _is_general_guard(node: Node) -> bool:
    """Tell whether this part of an expression asks which tool is called, or which arguments it has."""
    if node.kind == "variable":
        return str(node.value).partition(".")[0] == "tool"
    return node[:2] == ("function", "@in") and node.children[1] == ARGS


def _always_has(tool: Tool, name: str) -> bool:
    root = tool.schema.source
    required = any(name in branch.get("required", ()) for branch in schema_walk.branches(root, root, certain=True))
    filled = any(
        "default" in node for node in schema_walk.branches(tool.schema.properties.get(name), root, certain=True)
    )
    # A function's own defaults are filled in whether or not its schema shows them.
    from_function = type(tool) is not Tool and name in tool.schema.properties
    return required or filled or from_function or name in tool.bind


def _free_text(rule: Rule, tools: Sequence[Tool]) -> Iterator[Finding]:
    for tool in tools:
        for name, node in tool.schema.properties.items():
            if name not in (*rule.ungrounded, *tool.bind) and _holds_prose(name, node, tool.schema.source):
                message = (
                    f"{tool.name}.{name} is text that the model writes, so after untrusted text each call will ask."
                )
                yield Finding("free-text", rule.name, message)


def _holds_prose(name: str, node: Any, root: Json) -> bool:
    """Tell whether a property, or one inside it, is named like prose or may be very long, and has no fixed form."""
    inner = (
        each for part in schema_walk.descendants(node, root) for each in schema_walk.members(part, "properties").items()
    )
    for own_name, own in ((name, node), *inner):
        last_word = "".join(words_of(own_name)[-1:])
        for part in schema_walk.descendants(own, root, enter_properties=False):
            is_long = part.get("maxLength", 0) >= _LONG and last_word not in _LONG_IDENTIFIERS
            if "string" in part.get("type", ()) and part.keys().isdisjoint({"enum", "const", "format", "pattern"}):
                if is_long or last_word in _PROSE_NAMES:
                    return True
    return False


def _after_untrusted(rule: Rule, tools: Sequence[Tool]) -> Iterator[Finding]:
    exposed = [tool.name for tool in tools]
    if rule.after_untrusted and exposed:
        names = ", ".join(exposed[:3]) + (f" and {len(exposed) - 3} more" if len(exposed) > 3 else "")
        yield Finding("after-untrusted", rule.name, f"Text that a tool returned can set off {names} with nobody asked.")
