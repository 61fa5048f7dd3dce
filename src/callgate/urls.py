"""Check the URLs that users configure for models, HTTP tools, webhooks and MCP servers."""

from urllib.parse import SplitResult, urlsplit


def split_http_url(url: str) -> SplitResult | None:
    """Split an http:// or https:// URL into its parts. Return None if it has another scheme, no host or a bad port."""
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return parts if is_usable else None
