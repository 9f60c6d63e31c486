"""With this folder on PYTHONPATH, every Python process starts with the simulated device."""

import importlib.util
import sys
from pathlib import Path

# The package is loaded by its path, so that the rest of tests/ does not become importable by the program.
spec = importlib.util.spec_from_file_location("simcuda", Path(__file__).resolve().parent.parent / "__init__.py")
simcuda = importlib.util.module_from_spec(spec)
sys.modules["simcuda"] = simcuda
spec.loader.exec_module(simcuda)
simcuda.install()
