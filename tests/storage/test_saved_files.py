"""Files that earlier commits wrote open, and give the values that those commits gave."""

import base64
import functools
import importlib.metadata
import json
import os
import pickle
import subprocess
import sys
import traceback
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import storage_cases as cases

import gpusmooth
from gpusmooth._execution.frameworks.state import decode_operation
from gpusmooth._storage import format1

DATA_DIRECTORY = Path(__file__).parents[1] / "support" / "data"
# The changelog corrects the results of these statistics since 0.2.0.
CORRECTED_STATISTICS = {
    *("noise_model", "event_totals", "seasonal_event_totals", "glm_link_curve", "glm_lowess"),
    *("quantile_lowess", "quantile_working_series", "quantile_scores", "quantile_stderr_factor"),
}


class Archive:
    """The extracted files of one format, and the values that their version computed."""

    def __init__(self, name, directory):
        with zipfile.ZipFile(DATA_DIRECTORY / name / "fixtures.zip") as archive:
            archive.extractall(directory)
        self.directory, self.is_format1 = directory, name == "format1"
        self.expected = self.read_json("expected.json")

    def read_json(self, name):
        return json.loads((self.directory / name).read_text())

    def load(self, name, load_file=gpusmooth.load):
        """Return the file's object. Skip if an upgraded library cannot read its own objects."""
        try:
            return load_file(self.directory / name)
        except Exception as error:
            source = traceback.extract_tb(error.__traceback__)[-1].filename + str(error)
            for library, version in self.read_json("versions.json").items():
                module = library.replace("scikit-learn", "sklearn")
                if module in source and importlib.metadata.version(library) != version:
                    pytest.skip(f"{library} cannot read what its version {version} wrote")
            raise


@pytest.fixture(scope="module")
def open_archive(tmp_path_factory):
    return functools.cache(lambda name: Archive(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=["format1", "format2"])
def archive(request, open_archive):
    return open_archive(request.param)


@pytest.fixture
def old_archive(open_archive):
    return open_archive("format1")


def is_corrected(result, case, output):
    """Return whether the changelog lists a change since 0.2.0 to this output."""
    if isinstance(result, gpusmooth.EventEffect):
        return output == "upper"
    if case in ("poisson", "binomial", "rate") and output == "predict":
        return True
    independent_cases = "plain", "robust", "dates", "durations", "left"
    return output in ("stderr", "upper") and case not in independent_cases


@pytest.mark.parametrize("library", cases.CASE_FACTORIES)
def test_results_keep_their_values_and_labels(archive, library):
    pytest.importorskip(library)
    results = archive.load(f"{library}.pickle")
    for case, (refitted_result, at) in cases.make_cases(library).items():
        assert type(results[case]) is type(refitted_result)
        refitted = cases.compute_outputs(refitted_result, at)
        for output, value in cases.compute_outputs(results[case], at).items():
            key, actual = f"{library}/{case}/{output}", cases.to_floats(value)
            assert cases.describe_labels(value) == cases.describe_labels(refitted[output]), key
            if output in cases.STORED_OUTPUTS:
                assert_array_equal(actual, archive.expected[key], key)
            elif archive.is_format1 and is_corrected(refitted_result, case, output):
                atol = 0.02 if case == "quantile" else 1e-8  # whose stored curve differs too
                assert_allclose(actual, cases.to_floats(refitted[output]), 0, atol, err_msg=key)
            else:
                assert_allclose(actual, archive.expected[key], 1e-6, 1e-6, err_msg=key)


def test_results_can_be_plotted_and_saved_again(old_archive):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    data = pickle.dumps(old_archive.load("numpy.pickle"))
    assert b"gpusmooth._" not in data
    for case in ("dates", "stl"):
        assert pickle.loads(data)[case].plot(0).axes[0].lines
    pyplot.close("all")


@pytest.mark.parametrize("suffix", ["protocol0", "joblib", "zlib", "gzip", "bz2", "lzma", "xz"])
def test_nested_results_open_in_every_file_type(archive, suffix):
    nested = archive.load(f"nested.{suffix}")
    assert nested["list"][0] is nested["list"][1]
    assert type(nested["effect"]) is gpusmooth.EventEffect
    for fit in (nested["list"][0], nested["array"][0]):
        assert type(fit) is gpusmooth.Fit
        assert_array_equal(fit.fitted, archive.expected["nested"])


def test_poisson_fit_of_detected_rates_gets_the_band_of_its_counts(old_archive):
    expected = gpusmooth.fit(cases.COUNTS, family="poisson", weights=cases.EXPOSURES).interval()
    assert_allclose(old_archive.load("rates.pickle").interval(), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_estimators_keep_their_predictions(archive):
    pytest.importorskip("sklearn")
    for name, (_, rows) in cases.make_estimators().items():
        needs_migration = archive.is_format1 and name in ("curve", "function")
        for load_file in [gpusmooth.load] + [joblib.load] * (not needs_migration):
            actual = cases.apply_estimator(archive.load(f"{name}.joblib", load_file), rows)
            assert_allclose(actual, archive.expected[f"estimator/{name}"], 0, 1e-9)


def test_exported_program_keeps_its_results(archive):
    torch = pytest.importorskip("torch")
    gpusmooth.lowess(y := torch.tensor(cases.Y))  # registers the operator
    outputs = archive.load("model.pt2", torch.export.load).module()(y)
    for actual, expected in zip(outputs, archive.expected["model"], strict=True):
        assert_allclose(actual, expected, 0, 1e-9)


def test_every_exported_statistic_and_gradient_runs(archive):
    names = set()
    for text, (widths, inputs, expected) in archive.read_json("operator_calls.json").items():
        operation = decode_operation(text, widths)
        names.add(name := operation.statistic.spec.name)
        actual = operation.run_on_views([np.array(values, dtype) for values, dtype in inputs])
        for actual_array, expected_array in zip(actual, expected, strict=True):
            assert_array_equal(np.isnan(actual_array), np.isnan(expected_array), name)
            if not (archive.is_format1 and name in CORRECTED_STATISTICS):
                assert_allclose(actual_array, expected_array, 1e-6, 1e-7, err_msg=name)
    assert names >= {name for name, *_ in format1._STATISTICS.values()} or not archive.is_format1


def test_exported_operation_cannot_name_other_globals():
    text = base64.b64encode(pickle.dumps(os.getcwd)).decode()
    with pytest.raises(pickle.UnpicklingError, match="must not name .*getcwd"):
        decode_operation(text, [1])


def test_format2_file_does_not_import_the_migration(open_archive):
    path = open_archive("format2").directory / "numpy.pickle"
    code = "import sys, gpusmooth; gpusmooth.load(sys.argv[1]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert "gpusmooth._storage.loading" in output and "format1" not in output


@pytest.mark.parametrize("data", [b"", b"\xff not a pickle"])
def test_invalid_file_raises(tmp_path, data):
    (path := tmp_path / "fit.pickle").write_bytes(data)
    with pytest.raises(pickle.UnpicklingError, match="fit.pickle"):
        gpusmooth.load(path)
