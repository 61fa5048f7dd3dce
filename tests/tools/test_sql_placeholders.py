"""Finding the `:name` placeholders of an SQL tool."""

import pytest

from callgate import sql_tool


@pytest.mark.parametrize("opening", ["/* ", "' ", '" '])
def test_what_is_never_closed_runs_to_the_end_and_is_read_once(tmp_path, opening):
    # Searching on from each opening would take hours here, and would find `:other`.
    @sql_tool(tmp_path / "shop.db", f"SELECT :url {opening * 1_000_001} :other")
    def find(url: str) -> None:
        """Find a page."""

    assert find.outbound is False
