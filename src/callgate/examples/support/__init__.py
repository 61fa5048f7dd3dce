"""A help desk that writes."""
