# Any base with Python 3.11 and its venv module will do. torch's wheels bring CUDA with them.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/venv/bin:$PATH

# The dependencies come first, so that a change to the code reuses their layer.
COPY docker/requirements.txt /opt/finetune-app/
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --requirement /opt/finetune-app/requirements.txt

COPY . /opt/finetune-app/
# /work and /cache are open to all, so that `docker run --user` works with any id.
RUN pip install --no-cache-dir --no-deps /opt/finetune-app \
    && pip check \
    && useradd --uid 1000 --home-dir /cache trainer \
    && install -d -m 1777 /work /work/runs /cache

# The image has no compiler, which the Triton kernels of some torch operators would need.
ENV HOME=/cache \
    TORCH_DISABLE_NATIVE_JIT=1 \
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 \
    XDG_CACHE_HOME=/cache \
    USER=trainer \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /work
ENTRYPOINT ["/opt/finetune-app/docker/entrypoint.sh"]
CMD ["+experiment=quickstart"]
