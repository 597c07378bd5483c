"""The target's own replies, written in process or by a server."""
