"""Run a benchmark suite and update its tables in docs/."""

import argparse
import importlib

SUITES = {
    "main": "typical batches, compared with the exact reference implementations (the default)",
    "features": "bands, degree 2, surfaces, span selection, polynomials and events",
    "windows": "`period`, `side`, `max_gap` and spans above 1, relative to the default call",
    "seasons": "STL, compared with statsmodels and R",
    "defaults": "coverage of bands, accuracy of selected spans, and the cost of the defaults",
    "real_data": "the defaults on real series with points and blocks held out; with plots",
    "responses": "coverage of the bands of rates, probabilities and quantiles",
    "interfaces": "every function through pandas, xarray and Dask; groups; `compat.lowess`",
    "tensors": "PyTorch and JAX relative to NumPy, and to CuPy if a GPU is available",
    "worst_cases": "short series, missing values, ties, clusters and the Gaussian kernel",
    "edge_cases": "shapes and options that the engines were not tuned for, and startup time",
    "surfaces": "surfaces compared with R, their band coverage, and the memory of `polyfit`",
    "cube": "a Zarr cube larger than the memory of a Dask cluster",
    "instruction_counts": "instructions and launches of the CUDA engine, on an emulated GPU",
    "gpu": "the GPU benchmark, with the test suite on CuPy; it only prints",
    "dry_run": "the GPU benchmark on an emulated GPU, at tiny sizes",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    suite_help = "; ".join(f"{name}: {text}" for name, text in SUITES.items())
    parser.add_argument("suite", nargs="?", default="main", choices=SUITES, help=suite_help)
    parser.add_argument("--print-only", action="store_true", help="do not update docs/")
    arguments = parser.parse_args()
    from .measure import publish_table

    for name, text in importlib.import_module(f"bench.{arguments.suite}").generate_tables():
        print(f"\n{text}", flush=True)
        if name and not arguments.print_only:
            publish_table(name, text)


if __name__ == "__main__":
    main()
