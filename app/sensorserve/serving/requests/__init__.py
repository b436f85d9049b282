"""Takes a request from admission to its result: limits, queues and turns."""
