# Build from the repository's root: docker build -f docker/Dockerfile -t cl-replay .
FROM python:3.11-slim-bookworm

# Unset, torch is the default build, which brings its own CUDA libraries and also runs on CPU.
# Set it to the index that PyTorch's install page gives for a CPU-only or another CUDA build.
ARG TORCH_INDEX_URL=""
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 CL_REPLAY_DATA=/data HF_HOME=/data/huggingface TORCH_HOME=/data/torch

RUN env ${TORCH_INDEX_URL:+"PIP_INDEX_URL=$TORCH_INDEX_URL"} pip install torch==2.14.1 torchvision==0.29.1

COPY pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY cl_replay /source/cl_replay
# OpenCV's default build needs libGL, which this image lacks. pyproject.toml holds the other versions.
# hadolint ignore=DL3013
RUN pip install /source \
    && pip uninstall --yes opencv-python \
    && pip install --no-deps opencv-python-headless \
    && useradd --create-home --uid 1000 researcher \
    && install --directory --owner researcher /data /workspace /workspace/runs

# With `docker run --user`, the user has no name, which torch asks for, and no home.
ENV USER=researcher HOME=/tmp
USER 1000
WORKDIR /workspace
VOLUME ["/data", "/workspace/runs"]
ENTRYPOINT ["cl-replay"]
CMD ["fit", "--config", "demo"]
