"""The processes, sockets and connections of `sensorserve serve`. Only this package uses uvicorn."""
