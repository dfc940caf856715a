"""Limits on the cost of a call on an emulated GPU. The counts are exact, so nothing is timed."""

import sys

import pytest
from support import cuda_counts
from support.cuda_counts import BATCHES, FUNCTIONS, Workload, count_call, get_slots_per_point

import gpusmooth
from gpusmooth._engines.cuda.launch_config import compute_launch_config
from gpusmooth._engines.formulas.local_fit import PassSpec
from gpusmooth._engines.matrix.engine import MatrixEngine


def format_test_id(workload):
    return "-".join(map(str, workload))


@pytest.mark.parametrize("workload", BATCHES, ids=format_test_id)
def test_default_fit_stays_within_its_counts(install_device, workload):
    counts = count_call(gpusmooth.lowess, workload, frac=workload.frac)
    # The boundaries of windows over random x advance unevenly, so some threads of a warp wait.
    is_uneven = workload.layout == "per-series" and workload.frac < 0.5
    assert get_slots_per_point(counts, workload, "all") < (4900 if is_uneven else 4500)
    assert counts.launches == {"fit_series_kernel": 1} and counts.synchronizations == 1


@pytest.mark.parametrize("workload", cuda_counts.SHORT_SERIES, ids=format_test_id)
def test_short_series_stay_within_their_counts(install_device, workload):
    counts = count_call(gpusmooth.lowess, workload, frac=workload.frac)
    assert get_slots_per_point(counts, workload, "all") < 4600


@pytest.mark.parametrize("workload", cuda_counts.LONG_SERIES, ids=format_test_id)
def test_long_series_stays_within_its_counts_and_registers(install_device, workload):
    counts = count_call(gpusmooth.lowess, workload, frac=workload.frac)
    assert get_slots_per_point(counts, workload, "float64") < 3600
    resources = sys.modules["emulated_cuda"].get_resources("tiled_pass_kernel")
    assert resources.registers <= 128 and resources.spill_store_bytes == 0


@pytest.mark.parametrize("workload", cuda_counts.FLOAT32_BATCHES, ids=format_test_id)
def test_float32_input_avoids_slow_float64(install_device, workload):
    counts = count_call(gpusmooth.lowess, workload, frac=workload.frac)
    assert get_slots_per_point(counts, workload, "float64") < 150 and counts.synchronizations == 1


@pytest.mark.parametrize("label", FUNCTIONS)
def test_synchronizations_do_not_grow_with_passes_blocks_or_series(
    install_device, label, monkeypatch
):
    def count_synchronizations(series_count, point_count, it):
        workload = Workload(series_count, point_count, layout=0.2)
        counts = count_call(FUNCTIONS[label], workload, it=it)
        assert not counts.library_calls["svd"]
        return counts.synchronizations

    expected = count_synchronizations(3, 190, 1)
    monkeypatch.setattr(MatrixEngine, "block_entries", 2**14)
    assert count_synchronizations(7, 240, 4) == expected


def test_matrix_engine_does_not_synchronize_per_pass(install_device):
    workload = Workload(5, 200, layout=0.2)
    expected = count_call(gpusmooth.lowess, workload, it=1, engine="matrix")
    actual = count_call(gpusmooth.lowess, workload, it=5, engine="matrix")
    assert actual.synchronizations == expected.synchronizations


def test_cold_call_compiles_no_module_twice(install_device):
    cold_call = cuda_counts.measure_cold_call()
    assert cold_call.module_count <= 26 and cold_call.duplicate_module_count == 0


@pytest.mark.parametrize("shape", [(10**4, 1000), (10, 10**6), (1, 20_000)])
@pytest.mark.parametrize("frac", [0.1, 2 / 3])
def test_launch_config_occupies_an_h100(shape, frac):
    config = compute_launch_config(shape, frac * shape[1], PassSpec(), "float64", 132)
    block_count, block_size, _ = config.grid
    assert block_count >= 132 and block_count * block_size >= min(shape[0] * shape[1], 132 * 512)


def test_default_interval_synchronizes_only_for_three_more_statistics(install_device):
    """They are the span, the fit and the noise of the reference fit."""
    function, workload = FUNCTIONS["`fit` and a band"], Workload(5, 200, layout=0.2)
    baseline = count_call(function, workload, it=3, noise="independent").synchronizations
    assert count_call(function, workload).synchronizations <= baseline + 7
