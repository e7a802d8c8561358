"""The Trainer: an optional training loop."""
