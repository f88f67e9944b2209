# The image of a server or a site. From the repository's root:
#   docker build -f docker/Dockerfile -t unskew:cpu .
#   docker build -f docker/Dockerfile -t unskew:cuda --build-arg VARIANT=cuda .

# Any image with Python 3.11 or newer, its venv module and useradd.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS venv
RUN python3 -m venv /opt/venv

# Apart from the source, so that a change to the code installs no dependency again.
FROM venv AS dependencies
ARG VARIANT=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# PyPI's build brings its own CUDA libraries; the host supplies only the driver.
# For a driver or a GPU that is too old for it, CUDA_INDEX names another of PyTorch's indexes.
ARG CUDA_INDEX=""
RUN case "$VARIANT" in \
        cpu) pip install torch torchvision --index-url "$TORCH_INDEX" ;; \
        cuda) pip install torch torchvision ${CUDA_INDEX:+--index-url "$CUDA_INDEX"} ;; \
        *) echo "VARIANT is cpu or cuda, not $VARIANT." >&2; exit 2 ;; \
    esac
WORKDIR /build
COPY pyproject.toml ./
# Such as "hf lora".
ARG EXTRAS=""
RUN python -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
        print(*sum((p['optional-dependencies'][e] for e in sys.argv[1:]), p['dependencies']), sep='\n')" \
        $EXTRAS > requirements.txt \
    && pip install -r requirements.txt

FROM venv AS wheel
WORKDIR /build
COPY . ./
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM base AS runtime
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /node unskew \
    && install -d -o 1000 -g 1000 /node /results
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl
COPY docker/prepare.py /opt/prepare.py
COPY docker/supervise.py /opt/supervise.py
# COPY keeps the checkout's modes, which may bar other users.
RUN chmod 644 /opt/prepare.py /opt/supervise.py
# The image also runs under any other user id: torch then needs USER, and caches need a writable HOME.
# It has no C compiler, which torch would call to build some CUDA operations as it runs.
ENV USER=unskew \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    TORCH_DISABLE_NATIVE_JIT=1
USER 1000:1000
WORKDIR /node
EXPOSE 8443
# For a server. A site listens on no port: run it with --no-healthcheck.
HEALTHCHECK --interval=10s --timeout=20s --start-period=120s \
    CMD ["python", "-m", "unskew.server.health", "--kit", "/node/kit", "--port", "8443"]
ENTRYPOINT ["unskew"]
CMD ["--help"]
