"""Time each window option relative to the default call."""

from functools import partial

from support.cases import make_batch

import gpusmooth

from .measure import format_layout, format_ms, format_table, measure_relative_time, measure_seconds

BATCHES = [  # series, points, frac, layout
    (5_000, 365, 0.1, "shared"),
    (5_000, 365, 0.1, 0.2),
    (1_000, 2_000, 0.3, "per-series"),
    (30_000, 60, 0.3, "shared"),
    (1, 1_000_000, 0.001, "shared"),
    (1, 200, 0.2, "shared"),
]


def generate_rows():
    for series_count, point_count, frac, layout in BATCHES:
        y, x = make_batch(series_count, point_count, layout)
        for it in (None, 0):
            default_call = partial(gpusmooth.lowess, y, x=x, frac=frac, it=it)
            left_options = {"side": "left", "frac": None, "neighbors": int(frac * point_count)}
            pairs = [
                (partial(default_call, period=1.001), default_call),
                (partial(default_call, **left_options), default_call),
                (partial(default_call, at=x, max_gap=3 / point_count), partial(default_call, at=x)),
                (partial(default_call, frac=2), partial(default_call, frac=1)),
            ]
            label = f"{series_count:,} × {point_count:,}, {frac:.2g}, {it}, {format_layout(layout)}"
            yield [
                label,
                format_ms(measure_seconds(default_call, 0.3)),
                *(measure_relative_time(*pair) for pair in pairs),
            ]


def generate_tables():
    header = [
        "series × points, frac, it, x",
        "default ms",
        "`period`",
        '`side="left"`',
        "`max_gap`",
    ]
    yield "windows", format_table([*header, "`frac` 2 relative to 1"], generate_rows())
