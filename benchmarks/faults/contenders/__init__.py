"""Each module has `start(url, message)`, `recover`, `pause`, `resume` and `mcp`, and keeps its state in the folder."""
