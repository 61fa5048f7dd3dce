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
# These say which thing is meant, and an approver must see that. A `secret_id` or a `token_id` may be the secret itself.
_NAMES_A_THING = re.compile(
    "(card|pin)s?ids?$"
    "|(card|pin|cookie|secret|token|key)(name|title|label|type|brand|symbol|amount|count|index|price|address)$"
)


def words_of(name: str) -> list[str]:
    """Split a name such as `apiKey` or `X-API-Key` into its words, in lower case."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    """Return what an argument of this name seems to hold, or None if it may be shown and logged."""
    letters = "".join(filter(str.isalpha, plain_spelling(name)))
    words = {letters, *re.findall("[a-z]+", name.lower()), *words_of(name)}
    if _NAMES_A_THING.search(letters):
        return None
    if _SECRET_SUBSTRING.search(letters):
        return "secret"
    if any(word.endswith("tokens") for word in words):
        return None if _TOKEN_COUNT_HINT.search(letters.replace("admin", "").replace("account", "")) else "secret"
    if any(_SECRET_WORD.fullmatch(word) for word in words):
        return "secret"
    return "personal" if words & _PERSONAL_WORDS or _PERSONAL.search(letters) else None
