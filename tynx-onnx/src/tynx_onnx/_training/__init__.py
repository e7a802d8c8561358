"""What makes an imported model trainable."""
