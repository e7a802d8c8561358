"""The readers under the data sets of `tynx.utils.data`, for commands that take data files."""

from tynx.utils.data._table import Table

__all__ = ["Table"]
