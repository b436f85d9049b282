"""The model folder and which version is live, for the commands and the service alike."""
