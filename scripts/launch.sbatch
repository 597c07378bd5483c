#!/usr/bin/env bash
# From the checkout: sbatch scripts/launch.sbatch +exp=glm53 run.dir=/shared/runs/glm53
# The ranks save three minutes before the time limit. Submit the same line again to continue.
#SBATCH --job-name=specdraft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# --kill-on-bad-exit ends the other nodes when one fails, even if they are waiting inside NCCL.
srun --kill-on-bad-exit=1 scripts/launch.sh "$@"
