"""Each file here declares a command's arguments, in a function `add_to(commands)`."""

import importlib
import pkgutil
from typing import Any


def add_commands(commands: Any) -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").add_to(commands)
