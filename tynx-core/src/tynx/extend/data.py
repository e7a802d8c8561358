"""The readers under the data sets of `tynx.utils.data`, for commands that take data files."""

from tynx.utils.data._image_files import class_folders, find_images, open_image, read_image
from tynx.utils.data._layout import Advice
from tynx.utils.data._table import Table
from tynx.utils.data._text import read_records, read_text

__all__ = [
    "Advice",
    "Table",
    "class_folders",
    "find_images",
    "open_image",
    "read_image",
    "read_records",
    "read_text",
]
