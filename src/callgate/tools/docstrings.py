"""Split a docstring, in the style of Google, NumPy or Sphinx, into a tool's description and its parameters'.

Only the parts that are known to be for programmers are left out. All other text reaches the model, in its order.
"""

import re
import textwrap
from collections.abc import Container

import docstring_parser
from docstring_parser import DocstringStyle, ParseError

_INDENTED = r"(?:\n+[ \t].*)"
_UNDERLINE = r"[ \t]*\n-{3,}[ \t]*$"
_NUMPY_ENTRY = rf"\n+(?!.*{_UNDERLINE})[*\w]+(?:(?:, ?[*\w]+)*(?: ?:.*)?|\.[\w.]+)[ \t]*${_INDENTED}*"
_PARAMETERS = "(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)"
_RAISES = "(?:Raises|Exceptions|Except)"
_PARTS = {
    "google": rf"{_PARAMETERS}:[ \t]*({_INDENTED}+)",
    "numpy": rf"{_PARAMETERS}{_UNDERLINE}((?:{_NUMPY_ENTRY})+)",
    "sphinx": rf"[:@](?:param|parameter|arg|argument|key|keyword)( .*?:.*{_INDENTED}*)",
    "for_programmers": (
        rf"({_RAISES}:[ \t]*{_INDENTED}+|{_RAISES}{_UNDERLINE}(?:{_NUMPY_ENTRY})+"
        rf"|[:@](?:type|rtype|raises?|except|exception)\b.*:.*{_INDENTED}*)"
    ),
    "returns": rf"(?:Returns:[ \t]*$|[:@]returns?:)(.*{_INDENTED}*)",
}
_PART = "(?m)" + "|".join(f"^(?P<{kind}>{pattern})" for kind, pattern in _PARTS.items())
_STYLES = {
    "google": ("Args:", DocstringStyle.GOOGLE),
    "numpy": ("Parameters\n----------", DocstringStyle.NUMPYDOC),
    "sphinx": (":param", DocstringStyle.REST),
}


def read_docstring(text: str, parameters: Container[str]) -> tuple[str, dict[str, str]]:
    """Return the tool's description, and that of each parameter by its name."""
    if "\n" not in text:  # A single line is all description, even if it looks like a section.
        return text, {}
    described: dict[str, str] = {}
    paragraphs, end = [], 0
    for part in re.finditer(_PART, text):
        paragraphs.append(text[end : part.start()])
        end, kind, body = part.end(), part.lastgroup, part[(part.lastindex or 0) + 1]
        if kind == "returns":
            first, _, more = body.partition("\n")
            paragraphs.append("Returns: " + f"{first}\n{textwrap.dedent(more)}".strip())
        elif kind in _STYLES:
            heading, style = _STYLES[kind]
            try:
                entries = docstring_parser.parse(f"Summary.\n\n{heading}{body}", style).params
            except ParseError:  # There is prose among the entries.
                entries = []
            paragraphs += [] if entries else [part[0]]
            for entry in entries:
                names = [name.strip(" *") for name in entry.arg_name.split(",")]
                is_entry = entry.description and all(name.islower() and name.isidentifier() for name in names)
                if is_entry or all(name in parameters for name in names):
                    described |= dict.fromkeys(names, (entry.description or "").strip())
                else:  # It only looks like a parameter, as "Note: there is no undo" does.
                    paragraphs.append(f"{entry.arg_name}: {entry.description or entry.type_name or ''}")
    paragraphs.append(text[end:])
    return "\n\n".join(filter(None, (each.strip("\n").rstrip() for each in paragraphs))), described


def description_in_format_1(text: str) -> str:
    """Return the description that went into a tool's digest in a ledger of format 1, which still holds such digests."""
    if "\n" not in text:
        return text
    parsed = docstring_parser.parse(text)
    kept = ("examples", "example", "notes", "note", "warnings", "warning", "returns")
    sections = [f"{each.args[0].capitalize()}: {each.description}" for each in parsed.meta if each.args[0] in kept]
    return "\n\n".join([(parsed.description or "").strip(), *sections]).strip()
