"""The one helper of `onnxruntime.transformers` that libraries use for inference."""
