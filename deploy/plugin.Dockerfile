# Adds a plug-in to an image from the main Dockerfile. The build context is the plug-in's package.
# The service compiles its kernels on first use, into the cache volume.
ARG IMAGE=sensorserve

# Enough for Python and C++ ops, on either image.
FROM $IMAGE AS api-cpu
USER root
COPY . /opt/plugin
RUN pip install --no-cache-dir /opt/plugin
USER 10001

# Also adds nvcc, for CUDA ops. pip keeps to the toolkit's version that torch has installed.
FROM $IMAGE AS api
USER root
RUN pip install --no-cache-dir "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]"
COPY . /opt/plugin
RUN pip install --no-cache-dir /opt/plugin
USER 10001
