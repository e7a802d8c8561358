"""PyTorch-shaped functions: argument handling, broadcasting and type promotion over primitives."""
