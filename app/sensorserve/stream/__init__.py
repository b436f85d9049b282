"""`sensorserve stream`: plant connections -> rows -> the client -> plant connections."""
