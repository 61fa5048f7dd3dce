"""A blog assistant with the least privilege."""
