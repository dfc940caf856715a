"""Reduced Numba pipelines for the kernels. All use of Numba's private compiler API is here.

Numba would optimize each function three times and generate its machine code, and repeat that in
every caller up to the kernel. Here the functions are only linked, and the kernel is optimized once.
"""

import contextlib
from collections.abc import Callable
from types import FunctionType

import numba
from llvmlite import binding
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import LoweringPass, PassManager, register_pass
from numba.core.types.misc import unliteral

_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# These passes handle closures, `with`, array expressions and other features that no kernel uses.
_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
)


class _OptimizeOnceLibrary(JITCodeLibrary):
    """A code library that optimizes the linked module, and not each function."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager(opt=2, loop_vectorize=False)
        pass_manager.run(self._final_module, pass_builder)


class _LinkOnlyLibrary(_OptimizeOnceLibrary):
    """A code library that is neither optimized nor compiled, only linked into its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=False, analysis_only=False)
class _RegisterFunctionPass(LoweringPass):
    """Register a function for its callers, as Numba does after it generates machine code."""

    _name = "gpusmooth_register_function"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        lookup_key = object().__sizeof__  # any new built-in function object is unique
        state.library.finalize()
        state.targetctx.insert_user_function(lookup_key, state.cr.fndesc, [state.library])
        state.cr = state.cr._replace(cfunc=lookup_key)
        return False


def _build_pass_manager(
    state: compiler.StateDict, library_class: type[JITCodeLibrary]
) -> PassManager:
    """Return Numba's pipeline without `_UNUSED_PASSES`, set to emit into a `library_class`."""
    state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
    state.library.enable_object_caching()
    pass_manager = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
    pass_manager.passes = [entry for entry in pass_manager.passes if entry[0] not in _UNUSED_PASSES]
    return pass_manager


class _KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        return [_build_pass_manager(self.state, _OptimizeOnceLibrary)]


class _InlineCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        self.state.flags.no_compile = True
        pass_manager = _build_pass_manager(self.state, _LinkOnlyLibrary)
        pass_manager.add_pass_after(_RegisterFunctionPass, typed_passes.NativeLowering)
        pass_manager.finalize()
        return [pass_manager]


def jit_inline(function: FunctionType) -> object:
    """Wrap `function` so that it is inlined into the kernels that call it.

    LLVM then folds its constant arguments, so Numba's recompilation for each literal is disabled.
    """
    options = _JIT_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    dispatcher = numba.njit(function, pipeline_class=_InlineCompiler, **options)
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_template(
        [*map(unliteral, args)], kwargs
    )
    return dispatcher


def jit_kernel(function: FunctionType, signature: tuple[object, ...]) -> Callable[..., None]:
    """Compile `function` for `signature`, or load it from Numba's disk cache.

    The cache is optional: its directory may be read-only or full. Files that a killed process has
    left truncated are replaced.
    """
    for should_reset_cache in (False, True):
        dispatcher = numba.njit(function, pipeline_class=_KernelCompiler, **_JIT_OPTIONS)
        with contextlib.suppress(Exception):
            dispatcher.enable_caching()
            if should_reset_cache:
                dispatcher.recompile()  # this clears the cache's index
            dispatcher.compile(signature)
        if dispatcher.signatures:
            break
    else:
        dispatcher = numba.njit(function, pipeline_class=_KernelCompiler, **_JIT_OPTIONS)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher
