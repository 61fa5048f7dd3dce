"""A model's Markdown as HTML that is safe to put in a page."""

from collections.abc import Callable
from functools import cache

from callgate.jsontext import storable

_TAGS = "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul"


def render_html(markdown: str) -> str:
    """Render allow-listed HTML that runs no script and loads nothing.

    Raw HTML shows as text, and an image becomes a link: a fetched image would carry data out in its URL.
    """
    return _renderer()(storable(markdown))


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
    return lambda text: cleaner.clean(parser.render(text))
