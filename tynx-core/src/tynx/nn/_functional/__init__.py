"""The functions of `tynx.nn.functional`, one file per family."""
