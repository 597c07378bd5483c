"""The frozen model whose states the draft learns from."""
