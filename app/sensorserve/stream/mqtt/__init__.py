"""Takes readings from an MQTT broker, and publishes predictions to it."""
