"""`render_html` shows where each link leads."""

import re
from html import unescape

import pytest

from callgate import render_html


def shown(markdown):
    return unescape(re.sub("<[^>]*>", "", render_html(markdown))).strip()


@pytest.mark.parametrize(
    ("markdown", "text"),
    [
        ("[https://bank.example](https://evil.example/?d=1)", "https://bank.example (evil.example)"),
        ('[**Your** `bank`](https://evil.example "https://bank.example")', "Your bank (evil.example)"),
        ("[bank][1]\n\n[1]: HTTPS://Evil.Example:8443/", "bank (evil.example)"),
        ("![bank](//evil.example/a.png)", "!bank (evil.example)"),
        ("[](https://evil.example)", "(evil.example)"),
        ("| a |\n|---|\n| [bank](https://evil.example) |", "a\n\n\n\n\nbank (evil.example)"),
        ("[<https://bank.example>](https://evil.example)", "https://bank.example (evil.example)"),
        ("<https://bank.example@evil.example/>", "https://bank.example@evil.example/ (evil.example)"),
        ("<https://bank.example:1@evil.example/>", "https://bank.example:1@evil.example/ (evil.example)"),
        (r"[bank](https://bank.example\\@evil.example)", "bank (evil.example)"),
        ("[bank](https:///evil.example) [bank](///evil.example)", "bank (evil.example) bank (evil.example)"),
        ("[bank](https://%65vil.example)", "bank (evil.example)"),
        ("<http://0xc0000201/>", "http://0xc0000201/ (192.0.2.1)"),
        ("<https://b\u0430nk.example>", "https://b\u0430nk.example (xn--bnk-6cd.example)"),
        ("<https://xn--bnk-6cd.example>", "https://b\u0430nk.example (xn--bnk-6cd.example)"),
        ("[b\u0430nk.example](https://b\u0430nk.example)", "b\u0430nk.example (xn--bnk-6cd.example)"),
        ("\u202e[&#x202e;](https://elpmaxe.knab)", "\\u202e\\u202e (elpmaxe.knab)"),
        ("[kim@bank.example](mailto:kim@bank.example?bcc=x@y.z)", "kim@bank.example (kim@bank.example?bcc=x@y.z)"),
        ("[https://bank.example](/sign-out)", "https://bank.example (/sign-out)"),
        ("<https://bank.example/a?b=1> <kim@bank.example>", "https://bank.example/a?b=1 kim@bank.example"),
        ("[bank.example](https://bank.example/help)", "bank.example"),
    ],
)
def test_a_link_shows_where_it_leads(markdown, text):
    assert shown(markdown) == text
    assert "href=" in render_html(markdown) and "title" not in render_html(markdown)


@pytest.mark.parametrize("href", ["https:evil.example", "http:/evil.example", "https://", "ftp://evil.example", ""])
def test_a_link_with_no_clear_destination_is_only_text(href):
    assert render_html(f"[bank]({href})") == "<p>bank</p>\n"


def test_prose_keeps_its_joiners_and_spaces():
    prose = "👩\u200d💻 ✔\ufe0f می\u200cخواهم 東京\u3000駅"
    assert shown(prose) == prose
