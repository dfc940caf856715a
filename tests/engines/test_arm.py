"""The SIMD operations on ARM: LLVM cross-compiles them, and QEMU executes the machine code."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("numba")

from llvmlite import binding, ir

from gpusmooth._engines.cpu import simd

TRIPLE = "aarch64-unknown-linux-gnu"
ASSEMBLER, LINKER = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
EMULATOR = "qemu-aarch64-static"
MASKS = (np.arange(2**simd.LANES)[:, None] >> np.arange(simd.LANES) & 1).astype(bool)
LANE_VALUES = np.arange(1.0, simd.LANES + 1)


def build_compress_function(triple):
    """Return a module with `compress_in_place(vector)`, which keeps the positive lanes."""
    module, vector_type = ir.Module(), simd.FLOAT_VECTOR.llvm_type
    module.triple = triple
    function_type = ir.FunctionType(ir.VoidType(), [vector_type.as_pointer()])
    function = ir.Function(module, function_type, "compress_in_place")
    builder = ir.IRBuilder(function.append_basic_block())
    value = builder.load(function.args[0])
    mask = builder.fcmp_ordered(">", value, vector_type(None))
    builder.store(simd.emit_compress(builder, value, mask), function.args[0])
    builder.ret_void()
    return module


# Compresses each vector of input.bin, writes them to standard output (system call 64), and exits.
ENTRY_POINT = f"""
.global _start
_start:
    ldr x19, =vectors
    mov x20, {len(MASKS)}
1:  mov x0, x19
    bl compress_in_place
    add x19, x19, {8 * simd.LANES}
    subs x20, x20, 1
    b.ne 1b
    mov x0, 1
    ldr x1, =vectors
    ldr x2, ={8 * MASKS.size}
    mov x8, 64
    svc 0
    mov x0, 0
    mov x8, 93
    svc 0
.data
.balign 64
vectors: .incbin "input.bin"
"""


@pytest.mark.skipif(
    not (shutil.which(LINKER) and shutil.which(EMULATOR)),
    reason="needs qemu-user-static and binutils-aarch64-linux-gnu",
)
@pytest.mark.parametrize(
    ("cpu_name", "features", "vector_bits"),
    [
        ("neoverse-n1", "+neon", 128),  # Graviton 2
        ("neoverse-v1", "+neon,+sve", 256),  # Graviton 3
        ("neoverse-v2", "+neon,+sve,+sve2", 128),  # Graviton 4 and Grace
    ],
)
def test_compress_is_correct_for_every_mask(tmp_path, cpu_name, features, vector_bits):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target_machine = binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu_name, features, reloc="static", codemodel="small"
    )
    module = binding.parse_assembly(str(build_compress_function(TRIPLE)))
    (tmp_path / "compress.o").write_bytes(target_machine.emit_object(module))
    (tmp_path / "start.s").write_text(ENTRY_POINT)
    np.where(MASKS, LANE_VALUES, -LANE_VALUES).tofile(tmp_path / "input.bin")
    subprocess.run([ASSEMBLER, "start.s", "-o", "start.o"], cwd=tmp_path, check=True)
    subprocess.run([LINKER, "start.o", "compress.o", "-o", "program"], cwd=tmp_path, check=True)
    command = [EMULATOR, "-cpu", f"max,sve{vector_bits}=on", tmp_path / "program"]
    output = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
    for mask, actual in zip(MASKS, np.frombuffer(output).reshape(MASKS.shape), strict=True):
        assert_array_equal(actual[: mask.sum()], LANE_VALUES[mask])


@pytest.mark.parametrize("triple", [TRIPLE, "x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"])
def test_only_x86_uses_the_vector_compress_intrinsic(triple):
    assert ("vector.compress" in str(build_compress_function(triple))) == triple.startswith("x86")
