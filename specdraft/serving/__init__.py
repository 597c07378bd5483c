"""Draft folders, speculative decoding and acceptance."""
