"""Saving and loading tensors, plain containers and checkpoints, as safetensors."""
