# docker compose up           serves on a GPU
# docker compose up api-cpu   needs no GPU
# docker compose up plant     streams from a simulated plant, with no GPU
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
    - SENSORSERVE_TIME_ZONE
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
    build: &cpu-image
      context: .
      target: api-cpu
      args: [TORCH_CPU_INDEX]
    profiles: [cpu]
    command: [sensorserve, serve, --host, 0.0.0.0, --device, cpu]

  # The simulated plant. Its model and its prediction log last as long as this container does.
  plant-api:
    <<: *service
    build: *cpu-image
    profiles: [plant]
    environment: [SENSORSERVE_ALLOW_WRITES=1, SENSORSERVE_MODELS=/data/models]
    ports: ["127.0.0.1:${SENSORSERVE_PUBLISH_PORT:-8000}:8000"]
    volumes: [./examples:/examples:ro, cache:/cache]
    command:
      - sh
      - -c
      - >-
        { [ -d /data/models/boiler ] ||
        sensorserve train /examples/boiler.csv --target NOX --name boiler --missing -999; } &&
        exec sensorserve serve --device cpu

  broker:
    image: eclipse-mosquitto:2
    profiles: [plant]
    restart: unless-stopped
    command: [mosquitto, -c, /mosquitto-no-auth.conf] # It publishes no port.

  simulator: &plant-tool
    build: *cpu-image
    profiles: [plant]
    init: true
    restart: unless-stopped
    healthcheck: { disable: true }
    volumes: [./examples:/examples:ro]
    depends_on: [broker]
    command: [python, /examples/live_boiler.py, broker]

  plant:
    <<: *plant-tool
    depends_on: [broker, plant-api, simulator]
    # /examples is read-only, so the spool goes under /data, which is the user's home.
    volumes: [./examples:/examples:ro, spool:/data]
    command: [sensorserve, stream, /examples/plant.toml]

volumes:
  cache:
  data:
  spool:
