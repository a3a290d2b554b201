# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t expertd:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t expertd:gpu .
ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source && cp /source/constraints.txt /wheel

FROM python:${PYTHON}-slim-bookworm AS empty-venv
RUN python -m venv /opt/expertd
ENV PATH=/opt/expertd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/wheel/constraints.txt
COPY constraints.txt /wheel/

FROM empty-venv AS cpu-venv
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=wheel /wheel /wheel
RUN pip install /wheel/*.whl

# PyPI's torch brings CUDA, NCCL and Triton. The host needs NVIDIA's container toolkit, and driver 580 or later.
FROM empty-venv AS gpu-venv
RUN pip install torch
COPY --from=wheel /wheel /wheel
RUN pip install /wheel/*.whl

FROM python:${PYTHON}-slim-bookworm AS runtime
# A named volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home expertd && install -d -o expertd /models /claims
ENV PATH=/opt/expertd/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/models/cache
ENTRYPOINT ["expertd"]

FROM runtime AS gpu
# Triton compiles a launcher for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=gpu-venv /opt/expertd /opt/expertd
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/models/cache/triton
USER 10001

FROM runtime AS cpu
COPY --from=cpu-venv /opt/expertd /opt/expertd
USER 10001
