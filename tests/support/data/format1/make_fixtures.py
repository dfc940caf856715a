"""Write fixtures.zip, the files that gpusmooth saves, beside their expected values.

Run it outside the repository, with tests/ and a checkout of the version to record on PYTHONPATH:

    python make_fixtures.py OUTPUT_DIRECTORY

format1/fixtures.zip was written by 0.2.0 (commit c64add2), and format2/fixtures.zip by the commit
that added it. Do not rewrite either: they stand for the files that users have.
"""

import importlib.metadata
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import joblib
import numpy as np
import torch
from support import storage_cases as cases
from torch.utils._python_dispatch import TorchDispatchMode

import gpusmooth

LIBRARIES = "pandas polars pyarrow narwhals xarray astropy pint cftime torch scikit-learn"


def dump_with_joblib(value, compress=0):
    joblib.dump(value, file := io.BytesIO(), compress)
    return file.getvalue()


def record_results(files, expected):
    for library in cases.CASE_FACTORIES:
        results = cases.make_cases(library)
        for name, (result, at) in results.items():
            for output, value in cases.compute_outputs(result, at).items():
                expected[f"{library}/{name}/{output}"] = cases.to_floats(value).tolist()
        files[f"{library}.pickle"] = pickle.dumps({name: case[0] for name, case in results.items()})
    fit, rates = gpusmooth.fit(cases.Y[0]), cases.COUNTS / cases.EXPOSURES
    effect = gpusmooth.event_effect(cases.Y[0], during=cases.DURING)
    nested = {"list": [fit, fit], "array": np.array([fit]), "effect": effect}
    expected["nested"] = fit.fitted.tolist()
    files["nested.protocol0"] = pickle.dumps(nested, 0)
    files["nested.joblib"] = dump_with_joblib(nested)
    for method in ("zlib", "gzip", "bz2", "lzma", "xz"):
        files[f"nested.{method}"] = dump_with_joblib(nested, (method, 3))
    fit = gpusmooth.fit(rates, family="poisson", weights=cases.EXPOSURES)
    files["rates.pickle"] = pickle.dumps(fit)


def record_estimators(files, expected):
    for name, (estimator, X) in cases.make_estimators().items():
        files[f"{name}.joblib"] = dump_with_joblib(estimator)
        expected[f"estimator/{name}"] = cases.apply_estimator(estimator, X).tolist()


def call_differentiable_statistics(y):
    fit = gpusmooth.fit(y, it=1, noise="independent")
    outputs = [gpusmooth.lowess(y, x=cases.DATES, bandwidth="9D", it=1), fit.predict(cases.TARGETS)]
    outputs += [fit.residuals, fit.robust_weights, gpusmooth.fit(y, it=0).predict([3.5], 1)]
    return [*outputs, gpusmooth.event_effect(y, during=cases.DURING, it=1).difference]


def call_all_statistics(y):
    """Return outputs that need every statistic, with and without each of its optional inputs."""
    at, gappy_x = cases.TARGETS, np.delete(np.arange(cases.POINT_COUNT + 1), 5)
    outputs, counts = call_differentiable_statistics(y), torch.round(10 * y)
    for options in ({"it": 0}, {"it": 1}, {"family": "poisson"}, {"quantile": 0.7}):
        for noise in ("auto", "independent"):
            fit = gpusmooth.fit(counts, degree=2, noise=noise, **options)
            outputs += [fit.residuals, fit.leverage, fit.iterations, fit.predict(at, 2)]
            outputs += [fit.stderr(at), fit.stderr(at, 1), *fit.interval(simultaneous=True)]
            outputs += [] if "quantile" in options else fit.interval(at, kind="prediction")
        outputs.append(gpusmooth.lowess(counts, **options))
    for it in (0, 1):
        outputs += gpusmooth.fit_nd(y, x=cases.PREDICTORS, it=it, noise="independent").interval()
    for options in ({}, {"season": 4}, {"season": 4, "x": gappy_x}):
        outputs += gpusmooth.event_effect(y, during=cases.DURING, it=1, **options).interval()
    polynomial = gpusmooth.polyfit(y, degree=2, weights=np.ma.masked_less(cases.EXPOSURES, 2))
    outputs += [polynomial.predict(at), polynomial.rank, gpusmooth.smoother_matrix(y[0, :8])]
    outputs += [gpusmooth.stl(y, period=4).trend, gpusmooth.stl(y, period=4, x=gappy_x).trend]
    return [*outputs, gpusmooth.select_frac(y, candidates=[0.3, 1], it=0, noise="independent")]


class OperatorRecorder(TorchDispatchMode):
    """Records the arguments and results of gpusmooth's operator, once for each text."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if operator.namespace == "gpusmooth":
            text, widths, tensors = args
            inputs = [(tensor.tolist(), str(tensor.dtype)[6:]) for tensor in tensors]
            self.calls.setdefault(text, (widths, inputs, [result.tolist() for result in results]))
        return results


class Model(torch.nn.Module):
    def forward(self, y):
        fit = gpusmooth.fit(y, it=1, noise="independent")
        return *call_differentiable_statistics(y), *fit.interval(), gpusmooth.stl(y, period=4).trend


def record_programs(files, expected):
    y = torch.tensor(cases.Y)
    program = torch.export.export(Model(), (y,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, file := io.BytesIO())
    files["model.pt2"], expected["model"] = file.getvalue(), [r.tolist() for r in Model()(y)]
    with OperatorRecorder() as recorder:
        call_all_statistics(y)
        y.requires_grad_()
        bound = gpusmooth.fit(y, it=1).interval(simultaneous=True)[0]
        for output in (*call_differentiable_statistics(y), bound):
            torch.autograd.grad(output.nansum(), y, retain_graph=True)
    files["operator_calls.json"] = json.dumps(recorder.calls)


def write_archive(output_directory):
    files, expected = {}, {}
    record_results(files, expected)
    record_estimators(files, expected)
    record_programs(files, expected)
    files["expected.json"] = json.dumps(expected)
    files["versions.json"] = json.dumps(
        {n: importlib.metadata.version(n) for n in LIBRARIES.split()}
    )
    with zipfile.ZipFile(output_directory / "fixtures.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]))
