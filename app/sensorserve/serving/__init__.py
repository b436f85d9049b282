"""The running service, without HTTP: its device, its models and its health."""
