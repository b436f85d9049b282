# docker compose up           serves on a GPU
# docker compose up api-cpu   needs no GPU
x-service: &service
  init: true
  stop_grace_period: 35s
  restart: unless-stopped
  ports:
    - "${SENSORSERVE_PUBLISH_HOST:-127.0.0.1}:${SENSORSERVE_PUBLISH_PORT:-8000}:8000"
  environment:
    - SENSORSERVE_API_KEY
    - SENSORSERVE_DATABASE=${SENSORSERVE_DATABASE:-/data/sensorserve.db}
    - SENSORSERVE_DEFAULT_MODEL
    - SENSORSERVE_MATH
    - SENSORSERVE_WORKERS
    # The host's own clients do not look like loopback ones from inside. Publishing on any
    # chosen address renames this variable, which turns it off.
    - SENSORSERVE_ALLOW_WRITES${SENSORSERVE_PUBLISH_HOST:+_OFF}=1
  volumes:
    - ./models:/models:ro # The files must be readable by user 10001.
    - cache:/cache
    - data:/data

services:
  api:
    <<: *service
    build: .
    command: [sensorserve, serve, --host, 0.0.0.0, --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  api-cpu:
    <<: *service
    build:
      context: .
      target: api-cpu
      args: [TORCH_CPU_INDEX]
    profiles: [cpu]
    command: [sensorserve, serve, --host, 0.0.0.0, --device, cpu]

volumes:
  cache:
  data:
