"""Capture: trace a call into a program, optimise it, and replay it on a backend."""
