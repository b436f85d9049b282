"""Takes readings from an OPC UA server, and writes predictions to its nodes."""

from sensorserve.stream.opcua.link import OpcUaLink

__all__ = ["OpcUaLink"]
