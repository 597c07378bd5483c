#!/usr/bin/env bash
# Start one node of a training job. Run it once on every node, with the same arguments:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/launch.sh +exp=glm53 run.dir=/shared/runs/glm53
#
# Under Slurm these three come from the allocation: see launch.sbatch. MASTER_PORT and NPROC_PER_NODE (one rank a
# GPU, or one rank without GPUs) are optional.
set -euo pipefail

nodes=${NNODES:-${SLURM_NNODES:-1}}
node=${NODE_RANK:-${SLURM_NODEID:-}}
master=${MASTER_ADDR:-}
if [[ -z $master && -n ${SLURM_JOB_NODELIST:-} ]]; then
    master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
if ((nodes > 1)) && [[ -z $node || -z $master ]]; then
    echo "error: $nodes nodes need NODE_RANK (0 to $((nodes - 1))) and MASTER_ADDR (the address of node 0)" >&2
    exit 2
fi
python=${PYTHON:-python}
ranks=${NPROC_PER_NODE:-$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')}

# Seconds from SIGTERM to torchrun's SIGKILL. Its own 30 are few for a long step and a large checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-170}
# exec, so that the scheduler's SIGTERM reaches torchrun, which passes it on to the ranks.
exec "$python" -m torch.distributed.run --nnodes="$nodes" --node-rank="${node:-0}" --nproc-per-node="$ranks" \
    --master-addr="${master:-127.0.0.1}" --master-port="${MASTER_PORT:-29500}" -m specdraft train "$@"
