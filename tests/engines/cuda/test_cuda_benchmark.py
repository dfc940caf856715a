"""The GPU benchmark reports its failures."""


def test_timeout_of_the_test_suite_fails_the_gpu_benchmark(cupy):
    from bench.gpu import GpuBenchmark

    benchmark = GpuBenchmark()
    benchmark.run_tests(timeout=0.01)
    assert benchmark.failures
