"""`sensorserve stream`: reads a plant's tags, asks the service, and publishes its predictions."""
