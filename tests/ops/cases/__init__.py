"""A Case for each public operator: every other module of this folder defines one, as CASE."""

import importlib
import pkgutil

CASES = [
    importlib.import_module(f"{__name__}.{module.name}").CASE
    for module in pkgutil.iter_modules(__path__)
    if module.name != "case"
]
