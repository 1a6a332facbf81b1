# Only the export needs PyTorch, so it stays behind in this stage.
FROM python:3.12-slim AS build
WORKDIR /src
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /opt/wheel . \
    && pip install --no-cache-dir /opt/wheel/dfbnet-*.whl \
    && export-engines --out /opt/bundle --precision fp32 --device cpu

FROM python:3.12-slim
COPY docker/requirements.txt docker/healthcheck.py /opt/dfbnet/
RUN --mount=from=build,source=/opt/wheel,target=/opt/wheel \
    pip install --no-cache-dir -r /opt/dfbnet/requirements.txt 'onnxruntime>=1.27' \
    && pip install --no-cache-dir --no-deps /opt/wheel/dfbnet-*.whl \
    && useradd --uid 10001 --create-home dfbnet \
    && install --directory --owner dfbnet /var/cache/dfbnet
COPY --from=build /opt/bundle /opt/bundle

USER 10001
# On this address, the server needs DFBNET_API_KEY or DFBNET_ALLOW_UNAUTHENTICATED=1.
ENV DFBNET_BUNDLES=/opt/bundle DFBNET_HOST=0.0.0.0 DFBNET_DEVICE=cpu \
    DFBNET_CACHE=/var/cache/dfbnet
# gRPC is served once DFBNET_GRPC_PORT is set.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "/opt/dfbnet/healthcheck.py"]
CMD ["dfbnet", "serve"]
