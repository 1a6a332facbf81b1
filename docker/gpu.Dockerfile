# This one holds TensorRT 11.0. Any with CUDA 13 will do, which is 25.08 or later.
ARG TENSORRT_RELEASE=26.06

# Only the export needs PyTorch, so it stays behind in this stage.
FROM python:3.12-slim AS build
WORKDIR /src
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /opt/wheel . \
    && pip install --no-cache-dir /opt/wheel/dfbnet-*.whl \
    && export-engines --out /opt/bundle --precision fp16 --device cpu

# `--target learner`: the full install, which `dfbnet learn` needs.
FROM nvcr.io/nvidia/tensorrt:${TENSORRT_RELEASE}-py3 AS learner
RUN --mount=from=build,source=/opt/wheel,target=/opt/wheel \
    pip install --no-cache-dir /opt/wheel/dfbnet-*.whl \
    && useradd --uid 10001 --create-home dfbnet \
    && install --directory --owner dfbnet /var/cache/dfbnet
USER 10001
ENV DFBNET_CACHE=/var/cache/dfbnet HF_HOME=/var/cache/dfbnet/huggingface
CMD ["dfbnet", "learn", "/opt/bundle", "--data", "/var/lib/dfbnet/sample"]

# The server. This image brings TensorRT's Python package.
FROM nvcr.io/nvidia/tensorrt:${TENSORRT_RELEASE}-py3
COPY docker/requirements.txt docker/requirements-gpu.txt docker/healthcheck.py /opt/dfbnet/
RUN --mount=from=build,source=/opt/wheel,target=/opt/wheel \
    pip install --no-cache-dir -r /opt/dfbnet/requirements.txt -r /opt/dfbnet/requirements-gpu.txt \
    && pip install --no-cache-dir --no-deps /opt/wheel/dfbnet-*.whl \
    && useradd --uid 10001 --create-home dfbnet \
    && install --directory --owner dfbnet /var/cache/dfbnet
COPY --from=build /opt/bundle /opt/bundle

USER 10001
# On this address, the server needs DFBNET_API_KEY or DFBNET_ALLOW_UNAUTHENTICATED=1.
ENV DFBNET_BUNDLES=/opt/bundle DFBNET_HOST=0.0.0.0 DFBNET_BACKEND=tensorrt \
    DFBNET_CACHE=/var/cache/dfbnet
# gRPC is served once DFBNET_GRPC_PORT is set.
EXPOSE 8000 8001
# The first start builds the engines.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python3", "/opt/dfbnet/healthcheck.py"]
CMD ["dfbnet", "serve"]
