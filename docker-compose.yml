# docker compose up           serves on a GPU
# docker compose up api-cpu   needs no GPU
x-service: &service
  build: .
  init: true
  restart: unless-stopped
  ports:
    - "${SENSORSERVE_PUBLISH_HOST:-127.0.0.1}:${SENSORSERVE_PUBLISH_PORT:-8000}:8000"
  environment:
    SENSORSERVE_DEFAULT_MODEL: ${SENSORSERVE_DEFAULT_MODEL:-}
  volumes:
    - ./models:/models:ro # The files must be readable by user 10001.
    - cache:/cache
    - data:/data

services:
  api:
    <<: *service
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
    profiles: [cpu]
    command: [sensorserve, serve, --host, 0.0.0.0, --device, cpu]

volumes:
  cache:
  data:
