"""Product search from hostile input."""
