"""The ways to run a network on a device, and their timing."""
