# Compiles the kernels for every supported GPU. Building needs no GPU.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3 python3-venv
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/src

# torch has a layer of its own, so that a change to the source does not download it again.
COPY constraints.txt ./
RUN pip install --constraint constraints.txt torch numpy \
    && python -c "import torch; assert torch.version.cuda, 'this torch has no CUDA support'"

COPY pyproject.toml hatch_build.py README.md ./
COPY app app
COPY csrc csrc
COPY models/turbine/1.safetensors models/turbine/
RUN pip install --constraint constraints.txt ".[postgres,traces]"
RUN sensorserve build --cuda --out /opt/kernels --cache-dir /opt/src/cache
RUN SENSORSERVE_PREBUILT_DIR=/opt/kernels python -c \
    "from sensorserve.extension import load; assert load('cpu').source == load('cuda').source == 'prebuilt'"

# torch brings the CUDA libraries and the host brings the driver, so this needs no CUDA image.
FROM ubuntu:24.04
# Inductor and Triton compile at run time, and want a compiler and Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --no-create-home --home-dir /data sensorserve \
    && install --directory --owner sensorserve /cache /data \
    && install --directory /models
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/kernels /opt/kernels
ENV PATH=/opt/venv/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SENSORSERVE_HOST=0.0.0.0 \
    SENSORSERVE_PORT=8000 \
    SENSORSERVE_MODELS=/models \
    SENSORSERVE_PREBUILT_DIR=/opt/kernels \
    SENSORSERVE_CACHE_DIR=/cache/kernels \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    CUDA_CACHE_PATH=/cache/cuda
USER 10001
WORKDIR /data
EXPOSE 8000
# The start period covers a cold disk, CUDA's start and the driver compiling PTX for a new GPU.
HEALTHCHECK --start-period=180s --interval=15s --timeout=5s CMD python -c \
    "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SENSORSERVE_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"
CMD ["sensorserve", "serve"]
