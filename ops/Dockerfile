# From the repository's root: docker build -f ops/Dockerfile --target cpu (or cuda) -t rerankq .

FROM python:3.12-slim AS base
# The cache folder is made here, so that a volume mounted on it belongs to this user.
RUN pip install --no-cache-dir uv \
    && useradd --create-home --uid 10001 rerankq \
    && install -d -o rerankq /home/rerankq/.cache
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    RERANKQ_WORKER__HTTP_HOST=0.0.0.0 RERANKQ_WORKER__HTTP_PORT=8080
EXPOSE 8080
HEALTHCHECK --start-period=5m --timeout=10s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/healthz')"]
ENTRYPOINT ["rerankq"]
CMD ["serve"]
# Libraries are installed before the source is, so that a change to it does not fetch torch again.
COPY pyproject.toml /src/

FROM base AS cuda
# torch brings CUDA's libraries, and the host its driver. Triton compiles its launchers at start-up.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN uv pip install -r /src/pyproject.toml --extra redis --extra tracing
COPY . /src
RUN uv pip install --no-deps /src
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TORCHINDUCTOR_CACHE_DIR=/home/rerankq/.cache/inductor TRITON_CACHE_DIR=/home/rerankq/.cache/triton
USER 10001
CMD ["serve", "--gpus", "all"]

FROM base AS cpu
RUN uv pip install -r /src/pyproject.toml --extra redis --extra tracing --torch-backend cpu
COPY . /src
RUN uv pip install --no-deps /src
USER 10001
