"""Changes to a model's graph. Each edits the protobuf, so that a saved file has it too."""
