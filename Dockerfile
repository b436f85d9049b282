# docker build .                    serves on a GPU or the CPU
# docker build --target api-cpu .   serves on the CPU only, and is a quarter of the size

# torch brings the CUDA libraries and the host brings the driver, so this needs no CUDA image.
FROM ubuntu:24.04 AS base
# Plug-ins, Inductor and Triton compile at run time, and want a compiler and Python's headers.
# They use neither link-time optimisation nor a static libpython.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        g++ python3 python3-dev \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && find /usr \( -name lto1 -o -name '*lto-dump*' -o -name 'libpython3*.a' \) -delete
ENV PATH=/opt/venv/bin:$PATH

FROM base AS runtime
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --no-create-home --home-dir /data sensorserve \
    && install --directory --owner sensorserve /cache /data \
    && install --directory /models
ENV SENSORSERVE_HOST=0.0.0.0 \
    SENSORSERVE_PORT=8000 \
    SENSORSERVE_MODELS=/models \
    SENSORSERVE_PREBUILT_DIR=/opt/kernels \
    SENSORSERVE_CACHE_DIR=/cache/kernels \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor
USER 10001
WORKDIR /data
EXPOSE 8000
# The start period covers a cold disk, CUDA's start and the driver compiling PTX for a new GPU.
HEALTHCHECK --start-period=180s --interval=15s --timeout=5s CMD python -c \
    "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SENSORSERVE_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"
CMD ["sensorserve", "serve"]

FROM base AS build-cpu
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
RUN python3 -m venv /opt/venv
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/src

# Only torch comes from this index. If it is empty, pip looks where it looks for the rest.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# torch has a layer of its own, so that a change to the source does not download it again.
COPY constraints.txt ./
RUN pip install --constraint constraints.txt --no-deps ${TORCH_CPU_INDEX:+--index-url "$TORCH_CPU_INDEX"} torch \
    && pip install --constraint constraints.txt torch numpy \
    && python -c "import torch; assert not torch.version.cuda, 'this torch is not a CPU build'"

COPY . ./
RUN pip install --constraint constraints.txt ".[mqtt,opcua,postgres,traces]"
# The packages' own tests and the largest symbol tables take over 300 MB.
RUN cd /opt/venv/lib/python3.*/site-packages \
    && rm -rf torch/test networkx/*/tests sympy/*/tests sympy/*/*/tests \
    && find torch/bin -type f ! -name torch_shm_manager -delete \
    && strip --strip-unneeded torch/lib/libtorch_cpu.so torch/lib/libtorch_python.so \
        _polars_runtime*/*.so fontTools/*/*.so uvloop/*.so
RUN sensorserve build --out /opt/kernels --cache-dir /opt/src/cache
RUN SENSORSERVE_PREBUILT_DIR=/opt/kernels python -c \
    "from sensorserve.extension import load; assert load('cpu').source == 'prebuilt'"

FROM runtime AS api-cpu
COPY --from=build-cpu /opt/venv /opt/venv
COPY --from=build-cpu /opt/kernels /opt/kernels

# Compiles the kernels for the CPU and for every supported GPU. Building needs no GPU.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        g++ python3 python3-venv
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/src

COPY constraints.txt ./
RUN pip install --constraint constraints.txt torch numpy \
    && python -c "import torch; assert torch.version.cuda, 'this torch has no CUDA support'"

COPY . ./
RUN pip install --constraint constraints.txt ".[mqtt,opcua,postgres,traces]"
RUN sensorserve build --cuda --out /opt/kernels --cache-dir /opt/src/cache
RUN SENSORSERVE_PREBUILT_DIR=/opt/kernels python -c \
    "from sensorserve.extension import load; assert load('cpu').source == load('cuda').source == 'prebuilt'"

# The last stage is the default one.
FROM runtime AS api
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/kernels /opt/kernels
# GKE mounts the driver in /usr/local/nvidia, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache/triton \
    CUDA_CACHE_PATH=/cache/cuda
