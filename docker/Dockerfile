# From the repository's root:  docker build --file docker/Dockerfile --tag idbal .
# NVIDIA's image brings torch, Triton, Transformer Engine, Apex and NCCL.
ARG TAG=26.08-py3
FROM nvcr.io/nvidia/pytorch:${TAG}

WORKDIR /opt/id-balancing
COPY pyproject.toml constraints.txt ./
COPY docker/install.py docker/
RUN python docker/install.py dependencies

COPY . .
RUN python docker/install.py package

WORKDIR /workspace
