# The image for cluster=kubernetes: docker build --tag REGISTRY/trainyard:TAG .
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}
USER root

# The fused step on the CPU and torch.compile need a compiler when they run.
# Without the verbs libraries, NCCL passes InfiniBand and RoCE by, and uses TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 libnuma1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# torch's default build brings its CUDA libraries. It has a layer of its own, which a change of the code leaves alone.
ARG TORCH=2.13.0
RUN python -m pip install --no-cache-dir "torch==${TORCH}"

ARG EXTRAS=all
COPY pyproject.toml README.md LICENSE /src/
COPY conf /src/conf
COPY launcher /src/launcher
COPY plugins /src/plugins
RUN python -m pip install --no-cache-dir "/src[${EXTRAS}]" "torch==${TORCH}"

# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# A number, by which a kubelet can tell that it is not root. Any other user may use this name and home too.
RUN install --directory --mode=1777 /home/trainyard
ENV USER=trainyard HOME=/home/trainyard
USER 1000:1000
WORKDIR /home/trainyard
RUN trainyard check && rm -rf .cache

CMD ["trainyard", "doctor"]
