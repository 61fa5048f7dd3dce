"""The accounts payable example."""
