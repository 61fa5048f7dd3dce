"""A model's Markdown as HTML that is safe to put in a page."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from pydantic_core import Url

from callgate.invisible import readable
from callgate.jsontext import storable

if TYPE_CHECKING:
    from markdown_it.token import Token

_TAGS = "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul"
_WITH_HOST = re.compile(r"(?:https?:)?//(.*)", re.IGNORECASE)
_WITH_SCHEME = re.compile(r"[^/?#]*:")


def render_html(markdown: str) -> str:
    """Render allow-listed HTML that runs no script, loads nothing and shows where each link leads.

    Raw HTML shows as text, and an image becomes a link: a fetched image would carry data out in its URL.
    """
    # Last of all, since `&#x202e;` also gives a character that could turn a host's name around.
    return readable(_renderer()(storable(markdown)).replace("\r", ""))


@cache
def _renderer() -> Callable[[str], str]:
    import nh3
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
    cleaner = nh3.Cleaner(
        tags=set(_TAGS.split()),
        attributes={"a": {"href"}, "ol": {"start"}, "*": set()},
        url_schemes={"http", "https", "mailto"},
        link_rel="nofollow noopener noreferrer",
    )

    def render(markdown: str) -> str:
        blocks = parser.parse(markdown)
        for block in blocks:
            block.children = block.children and list(_with_destinations(block.children))
        return cleaner.clean(parser.renderer.render(blocks, parser.options, {}))

    return render


def _with_destinations(tokens: "list[Token]") -> "Iterator[Token]":
    """End each link's text with its destination. Leave only the text of a link whose destination is unclear."""
    from markdown_it.token import Token

    open_links: list[tuple[str, str | None]] = []  # An autolink can stand inside another link.
    for index, token in enumerate(tokens):
        if token.type == "link_open":
            href = str(token.attrs["href"])
            open_links.append((href, destination := _destination(href)))
            if destination is None:
                continue
        elif token.type == "link_close":
            href, destination = open_links.pop()
            if destination is None:
                continue
            is_one_text = tokens[index - 2].type == "link_open" and tokens[index - 1].type == "text"
            if not (is_one_text and _shows_destination(tokens[index - 1].content, href, destination)):
                yield Token("text", "", 0, content=f" ({destination})")
        yield token


def _destination(href: str) -> str | None:
    """Return the host that a browser would go to, in ASCII; or else the mail address, or the path on this site."""
    if found := _WITH_HOST.fullmatch(href):
        try:
            return Url(f"https://{found[1]}").host  # It follows the browsers' URL standard, which urllib doesn't.
        except ValueError:
            return None
    if href.lower().startswith("mailto:"):
        return href.partition(":")[2] or None
    return None if _WITH_SCHEME.match(href) else href or None


def _shows_destination(text: str, href: str, destination: str) -> bool:
    """Tell whether a link's text is its address, written so that nothing can be taken for another host."""
    starts_with_host = rf"https?://{re.escape(destination)}(:\d+)?([/?#]|$)"
    return text == destination or (text == href and bool(re.match(starts_with_host, text)))
