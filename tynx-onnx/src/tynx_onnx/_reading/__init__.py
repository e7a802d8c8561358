"""From a file to a graph and its weights, and back to a file."""
