"""Tensors, the dispatch point and the tape. Nothing here knows a particular primitive."""
