"""Modules that stored pickles name, and that have moved. This folder is on the package's path."""
