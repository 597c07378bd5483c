# The keys and their defaults are the dataclasses in specdraft/config/. `specdraft --help` lists them.
seed: 0
