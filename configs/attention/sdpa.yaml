backend: sdpa
