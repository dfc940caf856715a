"""The tuned constants that the GPU benchmark sweeps, because counts cannot decide them."""

from types import ModuleType
from typing import NamedTuple

from gpusmooth._engines import tuning

from .gpu_calls import CALLS, TimedCall, declare_series_call


class Sweep(NamedTuple):
    call: TimedCall
    constant_name: str
    values: list | dict  # a dict has a label for each value
    module: ModuleType = tuning


def scale_tile_radii(factor):
    return {
        key: [factor * radius for radius in radii] for key, radii in tuning.MAX_TILE_RADII.items()
    }


def label_powers_of_two(*exponents):
    return {f"2^{exponent}": 2**exponent for exponent in exponents}


def declare_long_series_call(neighbors):
    label = f"1,000 × 10,000, per-series x, {neighbors} neighbors"
    return declare_series_call(
        label, shape=(1000, 10_000), layout="per-series", neighbors=neighbors
    )


# The most important come first, since those for which no time is left are skipped.
SWEEPS = [
    *(
        sweep
        for name in ("shared", "per_series", "wide_per_series", "n365")
        for sweep in (
            Sweep(CALLS[name], "MAX_RUN_LENGTH", [5, 7, 9, 13, 17]),
            Sweep(CALLS[name], "TILE_RATIO_PER_RADIUS", [0.3, 0.37, 0.43, 0.5]),
        )
    ),
    *(
        sweep
        for name in ("n20", "n100")
        for sweep in (
            Sweep(CALLS[name], "MAX_DIRECT_POINTS_PER_THREAD", [2, 4, 5, 7, 13]),
            Sweep(CALLS[name], "SERIES_BLOCK_SIZE", [32, 64, 128, 256]),
        )
    ),
    Sweep(CALLS["n100"], "MAX_NEIGHBORS_FOR_DIRECT_SUMS", {"running": 20, "direct": 32}),
    Sweep(CALLS["n365"], "MAX_NEIGHBORS_FOR_DIRECT_SUMS", {"running": 32, "direct": 48}),
    Sweep(CALLS["it0"], "MAX_BAND_WIDTH", {"cuBLAS": 0, "banded": 400}),
    Sweep(CALLS["numpy"], "STREAMED_CHUNK_POINTS", label_powers_of_two(19, 20, 21, 22, 24)),
    Sweep(CALLS["numpy"], "COPY_BLOCK_BYTES", label_powers_of_two(20, 21, 22, 23)),
    Sweep(CALLS["numpy_band"], "TRANSFER_SEGMENT_BYTES", label_powers_of_two(23, 24, 25)),
    Sweep(CALLS["numpy_stl"], "MANY_LAUNCHES_CHUNK_FACTOR", [1, 2, 4, 8]),
    Sweep(CALLS["numpy"], "MAX_COPY_THREADS", [4, 8, 16]),
    Sweep(
        CALLS["n10000"],
        "MAX_TILE_RADII",
        {f"× {f}": scale_tile_radii(f) for f in (0.5, 0.75, 1, 1.25)},
    ),
    Sweep(CALLS["n10000"], "SHARED_BYTES_PER_THREAD", [128, 256, 384, 768]),
    Sweep(CALLS["n10000"], "MAX_TILE_TARGETS", [128, 256, 512]),
    Sweep(CALLS["n10000"], "MAX_PREFIX_SUM_SLOTS", [96, 128, 176, 240]),
    *(
        Sweep(declare_long_series_call(k), "TILE_FIT_COST", {"tiles": 0, "direct": k})
        for k in (32, 48, 96)
    ),
    Sweep(declare_long_series_call(1500), "MIN_NEIGHBORS_FOR_GPU_TREE", {"on": 1000, "off": 10**6}),
    Sweep(CALLS["long"], "MIN_POINTS_FOR_MULTIBLOCK_SELECT", {"on": 2**10, "off": 2**30}),
    Sweep(CALLS["float32"], "MIN_SLOWDOWN_FOR_FLOAT32", {"in float32": 0, "in float64": 1000}),
]
