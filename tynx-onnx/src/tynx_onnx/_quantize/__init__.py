"""Making quantised files. `quantizing.py` puts the steps in order."""
