FROM python:3.11-slim-bookworm AS build

# The index that torch comes from decides the device: .../whl/cu130 gives CUDA. Empty means pip's usual index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source

# torch is most of the image, so it gets a layer that a change to kvkeep does not rebuild.
COPY constraints.txt ./
RUN python3 -m venv /opt/kvkeep \
    && /opt/kvkeep/bin/pip install --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . ./
RUN /opt/kvkeep/bin/pip install --constraint constraints.txt '.[meaning,redis]'


FROM python:3.11-slim-bookworm

RUN useradd --uid 10001 --create-home kvkeep \
    && install --directory --owner kvkeep --group kvkeep /models /sessions
COPY --from=build /opt/kvkeep /opt/kvkeep

# Compiled kernels and calibrated shares lie beside the models, so that a new container has them too.
ENV PATH=/opt/kvkeep/bin:$PATH \
    HF_HOME=/models/huggingface \
    XDG_CACHE_HOME=/models/cache \
    XDG_DATA_HOME=/models/data \
    NUMBA_CACHE_DIR=/models/numba \
    KVKEEP_STORE=/sessions/sessions.db \
    KVKEEP_HOST=0.0.0.0 \
    KVKEEP_PORT=8000 \
    PYTHONUNBUFFERED=1
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001
WORKDIR /home/kvkeep
VOLUME ["/models", "/sessions"]
EXPOSE 8000

# The first start downloads the model and compiles the kernels. http.client, unlike urllib, ignores proxy variables.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m --retries=3 \
    CMD ["python3", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['KVKEEP_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]

ENTRYPOINT ["kvkeep"]
CMD ["serve"]
