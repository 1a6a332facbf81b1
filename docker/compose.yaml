name: dfbnet

x-server: &server
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
  # The server starts only if one of the first two is set.
  environment: [DFBNET_API_KEY, DFBNET_ALLOW_UNAUTHENTICATED, DFBNET_GRPC_PORT=8001]
  # TensorRT's engines, and the error budget.
  volumes: ["engines:/var/cache/dfbnet"]
  restart: unless-stopped
  # The default upload timeout and deadline, after which no accepted request is left.
  stop_grace_period: 65s

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: .., dockerfile: docker/cpu.Dockerfile }

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: .., dockerfile: docker/gpu.Dockerfile }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  engines:
