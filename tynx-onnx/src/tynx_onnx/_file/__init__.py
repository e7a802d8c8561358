"""Reading and writing .onnx files."""
