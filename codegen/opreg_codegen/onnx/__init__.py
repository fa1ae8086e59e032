"""ONNX: custom-domain schemas."""
