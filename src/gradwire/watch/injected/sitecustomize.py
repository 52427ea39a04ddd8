"""Loads Gradwire's recorder into a Python process of a watched job.

`gradwire watch` puts this folder first on PYTHONPATH, so Python imports this file at start-up. Any
Python that the job starts does so, of any version, which is why the syntax here is plain.
"""

import importlib
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120

try:
    # No version of torch that the recorder knows runs on an older Python.
    if "GRADWIRE_WATCH" in os.environ and sys.version_info >= (3, 10):
        importlib.import_module("gradwire_recorder").install()
finally:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]

# This file hides the user's own sitecustomize, so that one is imported in its place.
_this_module = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
