"""Target states on disk."""
