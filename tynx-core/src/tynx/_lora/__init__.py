"""Low-rank adapters. `tynx.lora` is the public face."""
