#!/usr/bin/env bash
# Lint, types and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
ruff check .
ruff format --check .
mypy
pytest -q -n 2 --dist worksteal "$@"
