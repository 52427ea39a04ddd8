import os
from pathlib import Path

import system_packages

# Ranks import these modules, and the tests' helpers, in order to run the functions in them.
_tests = Path(__file__).parents[1] / "tests"
_folders = [Path(__file__).parent, _tests, _tests / "unit", _tests / "distributed", _tests / "e2e"]
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, _folders))
os.environ["PATH"] = system_packages.search_path()
