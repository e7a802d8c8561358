"""Exports modules as ONNX."""
