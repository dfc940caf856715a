"""Benchmarks. Run `python -m bench --help` from the checkout."""

import sys
from pathlib import Path

# The benchmarks import `support` and `emulated_cuda`, which pytest also loads from tests/.
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
