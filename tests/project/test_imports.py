"""The dependency rules of docs/architecture.md, checked on the import graph."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["_storage", "_api", "_adapters", "_execution", "_stats", "_inputs", "_engines", "_lib"]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PATHS = {get_module_name(path): path for path in sorted(ROOT.glob("gpusmooth/**/*.py"))}


def list_imports(path):
    """Return the modules that `path` imports, also in functions and under TYPE_CHECKING."""
    package, modules = get_module_name(path.with_name("__init__.py")), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            modules |= {name if name in PATHS else base for name in names}
    return modules


IMPORTS = {module: list_imports(path) for module, path in PATHS.items()}


def find_imports(importer_pattern, imported_pattern):
    """Return the (importer, imported) pairs whose names start with these regular expressions."""
    return {
        (module.removeprefix("gpusmooth."), imported.removeprefix("gpusmooth."))
        for module, imports in IMPORTS.items()
        for imported in imports
        if re.match(rf"gpusmooth\.({importer_pattern})", module)
        and re.match(imported_pattern, imported)
    }


def find_modules_matching(pattern):
    return {
        module.removeprefix("gpusmooth.")
        for module, path in PATHS.items()
        if re.search(pattern, path.read_text(encoding="utf-8"))
    }


def test_import_graph_has_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("index", range(1, len(LAYERS)))
def test_no_layer_imports_a_higher_one(index):
    higher_layers = "|".join(LAYERS[:index])
    assert not find_imports(LAYERS[index], rf"gpusmooth\.(?!_storage\.format1)({higher_layers})")


def test_format_1_migration_imports_nothing_from_the_package():
    assert not find_imports(r"_storage\.format1", "gpusmooth")


def test_only_the_smoother_matrix_statistics_import_a_concrete_engine():
    assert not find_imports("_stats", r"gpusmooth\._engines\.(cpu|cuda|kernels)")
    assert not find_imports(r"_stats\.(?!smoother)", r"gpusmooth\._engines\.matrix")


def test_statistics_do_not_mention_the_retry_protocol():
    modules = find_modules_matching(r"(?i)retry|speculat|make_attempt")
    assert not {module for module in modules if module.startswith("_stats")}


def test_kernel_source_imports_no_host_code():
    allowed = r"_engines\.((cpu\.|cuda\.)?kernels|cpu\.simd|formulas|tuning)"
    assert not find_imports(r"_engines\.(\w+\.)?kernels", rf"gpusmooth\.(?!{allowed})")
    assert not find_imports(r"_engines\.kernels", r"gpusmooth\._engines\.(cpu|cuda)")


def test_cpu_and_cuda_engines_do_not_import_each_other():
    assert not find_imports(r"_engines\.cpu", r"gpusmooth\._engines\.cuda")
    assert not find_imports(r"_engines\.cuda", r"gpusmooth\._engines\.cpu")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"torch\.[\w.]*\b_[A-Za-z]", {"_lib.torch_internals"}),
        (r"cupyx\.jit(\._| import _)|\bjit\._", {"_engines.cuda.transpile"}),
        (r"numba\.core", {"_engines.cpu.numba_internals", "_engines.cpu.simd"}),
    ],
)
def test_each_private_api_is_confined(pattern, expected):
    assert find_modules_matching(pattern) == expected


def test_only_the_tests_of_the_benchmarks_import_them():
    for path in ROOT.glob("tests/**/*.py"):
        imports_bench = any(name.split(".")[0] == "bench" for name in list_imports(path))
        assert imports_bench == (path.name == "test_cuda_benchmark.py"), path
