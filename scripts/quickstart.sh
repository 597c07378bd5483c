#!/usr/bin/env bash
# Trains and evaluates a draft for SmolLM2-135M-Instruct. Arguments are overrides, such as run.dir=runs/other.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
specdraft train +exp=smol "$@"
specdraft eval +exp=smol "$@"
