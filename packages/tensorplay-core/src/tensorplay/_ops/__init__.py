"""The ops, by subject. Importing this package declares those of every module in it."""

import importlib
import os

for _file in sorted(os.listdir(__path__[0])):
    if _file.endswith((".py", ".pyc")) and not _file.startswith("_"):
        importlib.import_module(f"{__name__}.{_file.rpartition('.')[0]}")
importlib.import_module("tensorplay._construction")
