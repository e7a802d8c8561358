"""The layers of `tynx.nn`, one file per family."""
