backend: usp
