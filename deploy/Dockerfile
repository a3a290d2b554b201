# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t expertd:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t expertd:gpu .
ARG PYTHON=3.11
# Any Debian or Ubuntu image whose `python` has venv and its headers.
ARG BASE=python:${PYTHON}-slim-bookworm

FROM ${BASE} AS venv
RUN python -m venv /opt/expertd
ENV PATH=/opt/expertd/bin:$PATH

# Later stages copy the wheel, since podman 4 mounts a cached stage as empty.
FROM venv AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++ make ccache
COPY . /source
RUN --mount=type=cache,target=/ccache CCACHE_DIR=/ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache \
    pip wheel --no-deps --wheel-dir /wheel /source

# The layers of torch and the other requirements come before expertd's, so that an edit reuses them.
FROM venv AS runtime
# A named volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home expertd && install -d -o expertd /models /claims \
    && install -d -o expertd -m 700 /secrets
WORKDIR /opt/expertd
COPY pyproject.toml constraints.txt scripts/requirements.py ./
ENV HF_HOME=/models XDG_CACHE_HOME=/models/cache
ENTRYPOINT ["expertd"]

# PyPI's torch brings CUDA, NCCL and Triton. The host needs NVIDIA's container toolkit, and driver 580 or later.
FROM runtime AS gpu
# Triton compiles a launcher for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN python requirements.py > requirements.txt && pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl && rm -r /wheel
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/models/cache/triton
WORKDIR /models
USER 10001

FROM runtime AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
RUN python requirements.py > requirements.txt && pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl && rm -r /wheel
WORKDIR /models
USER 10001
