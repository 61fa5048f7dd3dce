"""Find the passwords and tokens in a server's entry, and mask them where the server repeats them."""

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from urllib.parse import unquote, unquote_plus, urlsplit

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.tools.scrubbing import MASK
from callgate.tools.secret_names import kind_of, words_of

_SHORTEST = 6
"""A shorter value stands in many texts by chance. It is masked only as a whole word, and only if it is a credential."""
_SHORTEST_WORD = 3
_MAX_CHARACTERS = 50_000
_SECRET_ENDINGS = {"pass", "pw", "pat", "bearer"}
_DOUBTFUL_ENDINGS = {"key", "auth", "sig", "signature"}
_URL_PASSWORD = re.compile(r"://[^\s:/]{0,200}:(?!\d+[/?])([^\s@]{1,1000}+(?:@[^\s@/?]{0,200}+){0,8})@")
_UNESCAPED_PASSWORD = re.compile(r"://[^\s:/]{0,200}:(?!\d+[/?])(\S{1,1000})@")
"""A password with a bare "@" and "/" breaks its URL, and the server's error then quotes all of it."""
_GO_PASSWORD = re.compile(r":([^\s:]{1,200})@(?:tcp|unix)\(")
_ORACLE_PASSWORD = re.compile(r"jdbc:oracle:\w{1,10}:[^\s/@]{1,200}/([^\s@]{1,200})@")
# As in `--token x`, `password=x`, `X-API-Key: x` and `"apiKey": "x"`.
_NAME = re.compile(r"""(?<![\w.-])(?:(--?[\w.-]{1,100}+) +(?![-=])|([\w.-]{1,100}+)["']? *[=:] *)""")
_VALUE = re.compile(
    r"""(?i:(?:bearer|basic|token) +)?(?:"((?:[^"\\]|\\.)*+)"?|'((?:[^'\\]|\\.)*+)'?|\{([^{}"]*+)\}"""
    r"|([^\s&;]*+)([&;][^\s=]*+(?!=))?)"
)
_OPTION = re.compile(r"--?[\w.-]+")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PATH = re.compile(r"~?[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")
_PATH_OF_WORDS = re.compile(r"(?:/[A-Z]?[a-z_ -]++\d*+)++/?")
_KEY_FILE = re.compile(r"[\w./\\-]+\.(?:json|ya?ml|toml|txt|env|pem|key|p12|pfx)")
_BARE_URL = re.compile(r"[\w+]+://[\w.:-]*(?:/[a-z_./-]*\d{0,4})?")
_SWITCHES = {"true", "false", "none", "null", "yes", "no", "on", "off", "0", "1"}
_PASSWORD_NAME = r"(?i:password|passwd|pwd|token|secret|api[_-]?key)"
_BEFORE_A_PASSWORD = rf"""{_PASSWORD_NAME}\\?["']? ?[=:] ?\\?["']?|--{_PASSWORD_NAME} """
_PLAIN_WORDS = re.compile(r"[a-z_ .-]{1,19}|[A-Z][a-z]+|[0-9]{1,9}")


class Credentials:
    """Collects the secrets of one entry while it is read, and masks them afterwards.

    A value is a credential if its name or its place says so. Others, such as the rest of `env`, only may be one.
    """

    def __init__(self) -> None:
        self._sure: set[str] = set()
        self._possible: set[str] = set()

    def add_arguments(self, arguments: Sequence[str]) -> None:
        for before, argument in pairwise(["", *arguments]):
            option, has_value, value = argument.partition("=")
            if has_value and _OPTION.fullmatch(option):
                self._add_named(option, value)
            elif _OPTION.fullmatch(before) and not argument.startswith("--") and not before.startswith("--no-"):
                self._add_named(before, argument)
                if before == "-p" and not re.fullmatch(r"[\d.:]+|.*/.*", argument):  # Else a port or a package.
                    self._possible.add(argument)
            self._search(argument)

    def add_environment(self, name: str, value: str) -> None:
        self._possible.add(value)
        self._add_named(name, value)
        self._search(value)

    def add_variable(self, name: str, value: str, *, is_default: bool) -> None:
        """Take what `${NAME}` stood for. A URL's own secrets are found where it is used."""
        self._add_named(name, value)
        if not (is_default or _PATH.match(value) or "://" in value):
            self._possible.add(value)

    def add_header(self, name: str, value: str) -> None:
        token = value.split(" ", 1)[-1]  # Less a scheme such as "Bearer".
        self._possible.add(token)
        self._add_named(name, token)
        if name.lower() == "cookie":
            self._possible.update(cookie.partition("=")[2] for cookie in value.split(";"))
        if value.lower().startswith("basic "):
            with suppress(ValueError):
                self._sure.add(b64decode(token).decode().partition(":")[2])

    def add_url(self, url: str) -> None:
        parts = urlsplit(url)
        self._search(url)
        for value in (pair.partition("=")[2] for pair in parts.query.split("&")):
            self._possible.update([value, unquote(value), unquote_plus(value)])
        if parts.username or parts.password:  # The server gets them in this form.
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._sure.add(b64encode(login.encode(errors="replace")).decode())

    def check_size(self) -> None:
        if sum(map(len, self._sure)) > _MAX_CHARACTERS:
            raise ConfigError(f"its passwords and tokens may have {_MAX_CHARACTERS:,} characters. Pass a file's path.")

    @property
    def has_any(self) -> bool:
        """Tell whether there is anything to mask in a result."""
        return bool(self._sure)

    def mask_message(self, text: str) -> str:
        """Mask all that may be a secret, in an error or in what a server wrote to stderr."""
        for value in self._only_possible:
            text = text.replace(value, MASK)
        return _masked(text, self._in_messages)

    def mask_data(self, text: str, key: str = "") -> str:
        """Mask the credentials in a result. One such as "postgres" is masked only where it stands as a password.

        `key` is the one under which the text stands in JSON.
        """
        if text and text in self._sure and re.search(rf"{_PASSWORD_NAME}$", key):
            return MASK
        return _masked(text, self._in_data)

    @cached_property
    def _only_possible(self) -> list[str]:
        """Leave out a part of a credential: with that part masked, the rest of it would not be found."""
        sure = "\0".join(self._sure)
        values = (value for value in self._possible if len(value) >= _SHORTEST and value not in sure)
        return sorted(values, key=len, reverse=True)

    @cached_property
    def _in_messages(self) -> list[re.Pattern[str]]:
        return [_pattern(value, as_password_only=len(value) < _SHORTEST_WORD) for value in self._longest_first()]

    @cached_property
    def _in_data(self) -> list[re.Pattern[str]]:
        return [_pattern(value, as_password_only=_is_plain(value)) for value in self._longest_first()]

    def _longest_first(self) -> list[str]:
        values = {form for value in self._sure for form in (value, unquote(value)) if form.strip()}
        return sorted(values, key=len, reverse=True)

    def _add_named(self, name: str, value: str) -> None:
        if not _may_name_a_secret(name) or _is_a_setting(value):
            return
        is_sure = _names_a_secret(name) or ("://" not in value and _looks_random(value))
        (self._sure if is_sure else self._possible).add(value.strip())

    def _search(self, text: str) -> None:
        """Find the secrets inside a URL, a connection string, a header, JSON or a shell's command."""
        if "@" in text:
            self._sure.update(_URL_PASSWORD.findall(text), _GO_PASSWORD.findall(text), _ORACLE_PASSWORD.findall(text))
            self._possible.update(_UNESCAPED_PASSWORD.findall(text))
        for name, value in _named_secrets(text):
            self._add_named(name, value)
        if not _PATH.match(text):
            self._possible.update(word for word in re.findall(r"[\w-]{16,}", text) if _looks_random(word))


def _named_secrets(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while found := _NAME.search(text, at):
        name, at = found[1] or found[2], found.end()
        is_user = text.endswith("://", 0, found.start())  # As in https://token:PASSWORD@host.
        if not is_user and _may_name_a_secret(name) and (value := _VALUE.match(text, at)):
            if value[4] is None:
                yield name, re.sub(r"\\(.)", r"\1", value[1] or value[2] or value[3] or "")
                at = value.end()
            else:
                # "&" and ";" end a value in a URL and in ODBC's form, and are part of it in libpq's.
                yield name, value[4]
                yield name, value[4] + (value[5] or "")
                at = value.end(4)


def _is_a_setting(value: str) -> bool:
    """Tell whether a value is a switch, a path or a bare address, which is no secret whatever its name says."""
    if _PATH.match(value):  # A key in base64 may begin with "/" too.
        return "." in value or bool(_PATH_OF_WORDS.fullmatch(value)) or os.path.exists(value)
    if _BARE_URL.fullmatch(value):
        return not _looks_random(value)
    return value.lower() in _SWITCHES or bool(_KEY_FILE.fullmatch(value))


def _may_name_a_secret(name: str) -> bool:
    """Tell whether a name speaks of a secret at all, as PROJECT_KEY and SECRETS_REGION do."""
    return kind_of(name[-200:]) == "secret" or _last_word(name) in _SECRET_ENDINGS | _DOUBTFUL_ENDINGS


def _names_a_secret(name: str) -> bool:
    last = _last_word(name)
    return last in _SECRET_ENDINGS or kind_of(name[-200:] if last == "key" else last) == "secret"


def _last_word(name: str) -> str:
    return (words_of(name[-200:]) or [name[-200:]])[-1]


def _looks_random(word: str) -> bool:
    return any(not (run.isalpha() or run.isdigit()) for run in _RANDOM_RUN.findall(word))


def _is_plain(value: str) -> bool:
    """Tell whether a value is short, or is plain words or a number, so that ordinary data may hold it too."""
    return len(value) < _SHORTEST or bool(_PLAIN_WORDS.fullmatch(value))


def _pattern(value: str, *, as_password_only: bool) -> re.Pattern[str]:
    spelt = "".join(map(_spellings, value))
    if as_password_only:
        in_an_address = rf"(://[^\s:/]{{0,200}}:|:(?={spelt}@(?:tcp|unix)\()){spelt}(?=@)"
        return re.compile(rf"{in_an_address}|({_BEFORE_A_PASSWORD}){spelt}(?![\w-])")
    return re.compile(spelt if len(value) >= _SHORTEST else rf"(?<![^\W_]){spelt}(?![^\W_])")


def _spellings(character: str) -> str:
    """Return a pattern for a character as it is, percent-encoded, or escaped as in JSON or a shell."""
    if character.isascii() and character.isalnum():
        return character
    encoded = "".join(f"%{byte:02x}" for byte in character.encode(errors="replace"))
    others = {json.dumps(character)[1:-1], f"\\{character}", "+" if character == " " else character} - {character}
    return f"(?:(?i:{encoded})|{'|'.join(map(re.escape, [*sorted(others), character]))})"


def _masked(text: str, patterns: Sequence[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(lambda found: "".join(found.groups("")) + MASK, text)  # A group is what stood before it.
    return text
