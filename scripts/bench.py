"""Benchmarks: `python scripts/bench.py NAME [--json FILE]`. Each is a module of scripts/benchmarks/."""

import argparse
import importlib
import json
from pathlib import Path


def main() -> None:
    names = sorted(path.stem for path in (Path(__file__).parent / "benchmarks").glob("[!_]*.py"))
    chooser = argparse.ArgumentParser(description=__doc__)
    chooser.add_argument("name", choices=names)
    chooser.add_argument("options", nargs=argparse.REMAINDER)
    chosen = chooser.parse_args()
    benchmark = importlib.import_module(f"benchmarks.{chosen.name}")
    parser = argparse.ArgumentParser(f"bench.py {chosen.name}", description=benchmark.__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    benchmark.add_arguments(parser)
    options = parser.parse_args(chosen.options)
    figures = json.dumps(benchmark.run(options), indent=2)
    print(figures)
    if options.json:
        options.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
