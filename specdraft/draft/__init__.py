"""The draft network and its training-time unroll."""
