"""Search over company documents."""
