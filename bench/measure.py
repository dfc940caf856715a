"""Timers, agreement checks and Markdown table formatting."""

import importlib
import math
import platform
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from gpusmooth._execution.process import get_default_workers

CORE_COUNT = get_default_workers()
ROOT = Path(__file__).parent.parent


def measure_seconds(call, min_total_seconds=1.0):
    """Return the minimum wall time of `call` in seconds, after one warm-up call.

    Repeat it for `min_total_seconds`, and at least three times unless it takes over 3 seconds.
    """
    times, warmup_start = [], time.perf_counter()
    call()
    min_repeats = 1 if time.perf_counter() - warmup_start > 3 else 3
    while len(times) < min_repeats or sum(times) < min_total_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compute_median_difference(actual, expected):
    """Return the median over series of the maximum absolute difference.

    The median ignores the few series on which the implementations differ by design. `expected` may
    hold only the first rows of the batch.
    """
    return float(np.median(np.nanmax(np.abs(actual[: len(expected)] - expected), axis=-1)))


def check_agreement(name, actual, expected, tolerance=1e-8):
    """Exit if `actual` differs from the result of implementation `name` by over `tolerance`."""
    if not (difference := compute_median_difference(actual, expected)) <= tolerance:
        raise SystemExit(f"{name} differs from gpusmooth by {difference:.1e} > {tolerance:.1e}")


def format_number(value):
    """Format `value` with at least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_ms(duration):
    """Format `duration`, in seconds or None, as milliseconds."""
    return "–" if duration is None else format_number(1000 * duration)


def format_ratio(numerator, denominator):
    return "–" if numerator is None else f"{format_number(numerator / denominator)}×"


def format_comparison(seconds, reference_seconds):
    """Return three table cells: both times in milliseconds, and the speedup."""
    speedup = format_ratio(reference_seconds, seconds)
    return format_ms(seconds), format_ms(reference_seconds), speedup


def measure_relative_time(call, baseline_call, repeat_count=3):
    """Format the time of `call` relative to `baseline_call`, alternating them to cancel drift."""
    pairs = [
        [measure_seconds(function, 0.02) for function in (call, baseline_call)]
        for _ in range(repeat_count)
    ]
    return format_ratio(*np.min(pairs, axis=0))


def format_layout(layout):
    return layout if isinstance(layout, str) else f"{layout:.0%} missing"


def format_table(header, rows):
    """Return a Markdown table, and print each row to stderr as it is computed."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append(row)
        print(*row, sep=" | ", file=sys.stderr)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def describe_machine():
    """Return a sentence that states the CPU and the library versions."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu = (match[1] if match else platform.machine()) + (" with AVX-512" * ("avx512f" in cpuinfo))
    packages = ("numpy", "numba", "statsmodels", "fastlowess", "scikit-misc")
    libraries = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{CORE_COUNT} cores of an {cpu}; Python {platform.python_version()}, {libraries}."


def publish_table(name, text):
    """Write `text` between the markers <!-- name --> and <!-- /name --> in the manual."""
    marker_pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    for path in ROOT.glob("docs/**/*.md"):
        if marker_pattern.search(page := path.read_text(encoding="utf-8")):
            path.write_text(
                marker_pattern.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page),
                encoding="utf-8",
            )


def import_emulator():
    """Import the tests' CUDA emulator, whose `install` must run before CuPy is imported."""
    return importlib.import_module("emulated_cuda")
