"""Causal language models: their folders, text, generation and tuning data."""
