# The image of a server or a site. From the repository's root:
#   docker build -f docker/Dockerfile -t unskew:cpu .
#   docker build -f docker/Dockerfile -t unskew:cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS venv
RUN python3 -m venv /opt/venv

FROM venv AS torch-cpu
RUN pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu

# PyPI's build brings its own CUDA libraries; the host supplies only the driver.
FROM venv AS torch-cuda
RUN pip install torch torchvision

# Apart from the source, so that a change to the code installs no dependency again.
FROM torch-${VARIANT} AS dependencies
WORKDIR /build
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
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
# The image also runs under any other user id: torch then needs USER, and caches need a writable HOME.
ENV USER=unskew \
    HOME=/tmp \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /node
EXPOSE 8443
# For a server. A site listens on no port: run it with --no-healthcheck, as the compose files do.
HEALTHCHECK --interval=10s --timeout=20s --start-period=120s \
    CMD ["python", "-m", "unskew.server.health", "--kit", "/node/kit", "--port", "8443"]
ENTRYPOINT ["unskew"]
CMD ["--help"]
