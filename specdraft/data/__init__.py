"""From users' files to samples, and stored target states."""
