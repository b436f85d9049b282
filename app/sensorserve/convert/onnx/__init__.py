"""ONNX files: translating one into a model, and writing a model as one."""
