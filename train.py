"""`torchrun train.py key=value ...` is `specdraft train key=value ...`."""

import sys

from specdraft.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
