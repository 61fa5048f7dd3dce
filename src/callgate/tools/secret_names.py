"""Telling from an argument's name whether it holds a secret, or a personal number that only an approver needs."""

import re
from functools import lru_cache
from typing import Literal

from callgate.spelling import plain_spelling

Kind = Literal["secret", "personal"]

_SECRET_SUBSTRING = re.compile(
    "passw(or)?d|passphrase|passcode|secret(?!ar)|(api|access|private|signing|encryption|session)key|authori[sz]ation"
    "|credential|socialsecurity|(credit|debit|payment|gift|bank)card|card(num|no$)|^pin(code|number)"
    "|(security|verification|recovery|backup|auth|mfa|onetime)code|(seed|recovery)phrase|connectionstring"
    "|passwort|kennwort|motdepasse|contraseña|пароль|비밀번호|암호|인증번호|카드번호|주민(등록)?번호"
    "|密码|密碼|验证码|卡号|パスワード|暗証番号|カード番号"
)
_SECRET_WORD = re.compile(
    r"\w*token|token(?!s$|i[sz])\w+|cards?|\w*ssns?|ssn\w+|pwd|cv[vc]|pins?|[th]?otp(code)?|cookies?|jwt|dsn|senha"
)
_PERSONAL = re.compile(
    "(account|acct|routing)(number|num|no|nr)s?$|bankaccount$|sortcode|passport(number|no)?$|(tax|national)id$"
    "|dateofbirth|birthdate|kontonummer|계좌|账号|口座番号"
)
_PERSONAL_WORDS = {"iban", "ibans", "dob"}
# "access_tokens" are secrets; "max_tokens" is a number.
_TOKEN_COUNT_HINT = re.compile(
    "max|min|num|total|count|limit|budget|used|usage|input|output|prompt|completion|reasoning|cached|context"
)
# The names below only point at a thing or describe it, and an approver must see which thing is meant.
_THING = (
    "(?:card|pin|cookie|secret|token|key|credential|password|passphrase|passcode|authori[sz]ation|otp|jwt|string)s?"
)
_POINTERS = "id|uuid|guid|arn|slug|count|type|kind|status"
_PROPERTIES = (
    "name|title|label|alias|description|tag|category|brand|network|issuer|provider|owner|symbol|colou?r|ref|reference"
    "|index|position|version|amount|price|balance|currency|limit|budget|usage|length|size|address|path|domain"
    "|scope|policy|format|algorithm|method|ttl|lifetime|(?:created|updated|changed)(?:at|by)"
)
_DESCRIBES_A_THING = re.compile(
    rf"{_THING}(?:{_POINTERS}|{_PROPERTIES})s?$"
    rf"|(?:secret|token|key|password|cookie)(?:expiry|expiration|expires)(?:at|in|date|days|seconds)?$"
    rf"|cardlast(?:four)?(?:digits)?$|^(?:num|numberof|max|min|total)(?:cards|pins|cookies)$"
    rf"|^(?:next|(?:next|prev|previous)?page|pagination|continuation)token$"
)
_POINTER = re.compile(rf"(?:{_POINTERS})s?")
# Vault's `secret_id` is a password, and so is the id of a reset or a session. `passwords_by_id` holds passwords.
_SECRET_DESPITE_ITS_END = re.compile(
    "(?:secret|reset|session|sessiontoken|sessioncookie|ssn|socialsecurity)(?:uu)?ids?$"
)
_LINKING_WORDS = {"and", "or", "by", "for", "of", "per", "with", "to", "from"}


def words_of(name: str) -> list[str]:
    """Split a name such as `apiKey` or `X-API-Key` into its words, in lower case."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    """Return what an argument of this name seems to hold, or None if it may be shown and logged."""
    letters = "".join(filter(str.isalpha, plain_spelling(name)))
    words = {letters, *re.findall("[a-z]+", name.lower()), *words_of(name)}
    if _mentions_a_secret(letters, words) and not _only_points(letters, words_of(name)):
        return "secret"
    return "personal" if words & _PERSONAL_WORDS or _PERSONAL.search(letters) else None


def _mentions_a_secret(letters: str, words: set[str]) -> bool:
    if _SECRET_SUBSTRING.search(letters):
        return True
    if any(word.endswith("tokens") for word in words):
        return not _TOKEN_COUNT_HINT.search(letters.replace("admin", "").replace("account", ""))
    return any(_SECRET_WORD.fullmatch(word) for word in words)


def _only_points(letters: str, words: list[str]) -> bool:
    """Tell whether a name that mentions a secret is that of its id, its count, its kind or the like."""
    if _SECRET_DESPITE_ITS_END.search(letters):
        return False
    # In `from_card_id` the first word links nothing. In `pin_for_card_id` the value is the PIN.
    before_link = words[: max((at for at, word in enumerate(words[:-1]) if word in _LINKING_WORDS), default=0)]
    if _mentions_a_secret("".join(before_link), set(before_link)):
        return False
    ends_in_pointer = bool(words) and letters.endswith(words[-1]) and _POINTER.fullmatch(words[-1])
    return bool(ends_in_pointer or _DESCRIBES_A_THING.search(letters))
