"""Conversion of an ONNX model to source code. `function.convert` is the way in."""
