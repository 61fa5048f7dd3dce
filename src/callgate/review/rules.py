"""A policy's entries, held against the schemas of the tools that they cover."""

from collections.abc import Iterator, Sequence

from callgate.policy import Limit, Policy, Rule
from callgate.policy.faults import KnownTools, find_faults
from callgate.policy.syntax import ARGS, Node
from callgate.review.findings import Finding
from callgate.tools import Tool, schema_walk


def review_policy(policy: Policy, known: KnownTools) -> Iterator[Finding]:
    faults = list(find_faults(policy, known))
    for entry, code, message in faults:
        # A message that starts with a name keeps that name's spelling.
        is_sentence = message.startswith(("no tool ", "none of ", "it "))
        yield Finding(code, entry.name, message[0].upper() + message[1:] if is_sentence else message)
    faulty = {fault.entry for fault in faults}
    for entry, tools in policy.coverage(known.tools).items():
        if entry not in faulty:
            yield from _absent_arguments(entry, tools)
        if isinstance(entry, Rule):
            yield from _after_untrusted(entry, tools)


def _absent_arguments(entry: Rule | Limit, tools: Sequence[Tool]) -> Iterator[Finding]:
    if entry.expression is None or entry.expression.tree is None:
        return
    nodes = list(entry.expression.tree.walk())
    if any(map(_is_general_guard, nodes)):
        return
    for name in sorted(entry.expression.arguments() - {node.argument() for node in nodes if node.kind == "has"}):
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


def _after_untrusted(rule: Rule, tools: Sequence[Tool]) -> Iterator[Finding]:
    exposed = [tool.name for tool in tools if tool.effect == "write" or tool.outbound]
    if rule.after_untrusted and exposed:
        names = ", ".join(exposed[:3]) + (f" and {len(exposed) - 3} more" if len(exposed) > 3 else "")
        yield Finding("after-untrusted", rule.name, f"Text that a tool returned can set off {names} with nobody asked.")
