"""What `check` can find, and how a finding is silenced."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from callgate.errors import ConfigError, did_you_mean
from callgate.policy.faults import ERRORS

SEVERITIES = ("error", "warning", "note")
CODES = {
    **{code: ("error", fix) for code, fix in ERRORS.items()},
    "overridden-rule": ("warning", "Remove it, unless it is switched off only for a while."),
    "overridden-quota": ("warning", "Check the numbers and windows of the two, or remove this one."),
    "absent-argument": ("warning", "Begin with has(args.NAME) &&, or narrow the entry's tools."),
    "absent-facts": (
        "warning",
        "Give that tool facts too, begin with has(facts.NAME) &&, or narrow the entry's tools.",
    ),
    "unknown-field": ("warning", "Correct the path in trusted_fields, or the return type."),
    "after-untrusted": (
        "warning",
        'Write after_untrusted = "grounded", unless an attacker could do no harm with these.',
    ),
    "free-text": ("warning", "List it under ungrounded, if an attacker could do no harm with that text."),
    "identity-argument": ("warning", 'Fill it from the context: bind={"NAME": "user.id"}.'),
    "idempotency-argument": ("warning", 'Use ctx.idempotency_key, or bind={"NAME": "idempotency_key"}.'),
    "no-description": ("warning", "Say what the tool does, when to use it and when not."),
    "should-be-enum": ("warning", "List the values with Literal[...] or enum."),
    "near-duplicate": ("warning", "Merge the two, or say in each description when to use the other."),
    "large-catalogue": ("warning", "Give the agent a Router, or fewer tools."),
    "no-window": ("note", 'Give it a window, such as window = "30d", unless the tokens are meant to last for good.'),
    "large-definition": ("note", "Shorten the descriptions, or split the tool."),
    "name-form": ("note", "Name it verb_noun, such as get_order."),
    "no-guidance": ("note", 'Add a sentence such as "Use when ..., not for ...".'),
    "unbounded": ("note", "Set max_length (maxLength or maxItems in a schema)."),
    "open-object": ("note", "Name the properties and set additionalProperties to false."),
    "not-strict": ("note", "Change the part named, or accept that only callgate enforces this schema."),
}
"""Each code's severity and fix, gravest first."""


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    place: str
    """`tool`, `tool.argument`, an entry's name such as `rule 2`, or `catalogue`."""
    message: str

    @property
    def severity(self) -> str:
        return CODES[self.code][0]

    @property
    def fix(self) -> str:
        return CODES[self.code][1]


def unsilenced(findings: Iterable[Finding], ignore: Sequence[str]) -> list[Finding]:
    """Drop the findings that a `CODE` or `CODE:PLACE` covers, and sort the rest. Both parts may be globs."""
    patterns = [_pattern(entry) for entry in ([ignore] if isinstance(ignore, str) else ignore)]
    kept = [found for found in dict.fromkeys(findings) if not any(_covers(*pattern, found) for pattern in patterns)]
    return sorted(kept, key=lambda found: list(CODES).index(found.code))


def _pattern(entry: str) -> tuple[str, str]:
    code, _, place = entry.partition(":")
    code = code.strip().lower()
    if not any(fnmatchcase(known, code) for known in CODES):
        raise ConfigError(f"Can't ignore {entry!r}: there is no such code.{did_you_mean(code, CODES)}")
    return code, place.strip() or "*"


def _covers(code: str, place: str, found: Finding) -> bool:
    if found.code in ERRORS:  # The gate refuses the policy whatever is ignored here.
        return False
    inside = f"{found.place}.".startswith(f"{place}.")  # A tool's place covers its arguments.
    return fnmatchcase(found.code, code) and (inside or fnmatchcase(found.place, place))
