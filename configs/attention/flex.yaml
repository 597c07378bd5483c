backend: flex
