# A CUDA image with flash-attn. It has never been built or run.
#   docker build -t specdraft .
#   docker run --gpus all --ipc=host -v "$PWD/runs:/specdraft/runs" specdraft torchrun train.py +exp=smol
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# flash-attn compiles against the installed torch. Each job takes several GB of memory.
ARG MAX_JOBS=4
RUN pip install torch==2.13.0 ninja packaging psutil setuptools wheel \
    && pip install --no-build-isolation flash-attn

WORKDIR /specdraft
COPY . .
RUN pip install --editable ".[fla,flash,wandb]"

# A bare `torchrun` then starts one rank for each GPU.
ENV PET_NPROC_PER_NODE=gpu
CMD ["specdraft", "--help"]
