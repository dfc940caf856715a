"""Elementwise formulas that all engines share."""

from typing import Any

Lanes = Any  # floats processed together: an array, a SIMD vector, or one scalar per GPU thread
Mask = Any  # booleans in the same layout
