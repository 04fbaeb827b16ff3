"""The inner loop, compiled for processors other than this one."""

import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from llvmlite import ir
from numba import from_dtype

from cgen_kernels import cpu, reference
from cgen_kernels.cpu import operands, tile
from cgen_kernels.cpu.vector import I64, Pointer

NUM_ROWS, NUM_INPUTS = 3, 64
ARM, X86 = "aarch64-linux-gnu", "x86_64-linux-gnu"
WRITE_AND_EXIT = f"""
.text; .global _start; _start: bl multiply
mov x1, x0; mov x0, 1; mov x2, {4 * NUM_ROWS * tile.PANEL}; mov x8, 64; svc 0
mov x0, 0; mov x8, 93; svc 0
"""


def compiled(monkeypatch, triple, processor, x, codes):
    """The assembly of a function that gives the address of `x @ codes`."""
    is_wide = processor in ("znver4", "icelake-server", "skylake-avx512")
    monkeypatch.setattr(operands, "HAS_VNNI", processor in ("alderlake", "icelake-server"))
    monkeypatch.setattr(operands, "HAS_AVX512", is_wide)
    monkeypatch.setattr(operands, "HAS_BYTE_TABLES", is_wide and x.dtype == np.uint16)
    module = ir.Module()
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(I64, []), "multiply").append_basic_block())

    def pointer(array):
        content = ir.ArrayType(ir.IntType(8), array.nbytes)(bytearray(array.tobytes()))
        data = ir.GlobalVariable(module, content.type, module.get_unique_name("array"))
        data.initializer, data.align = content, 64
        element = ir.FloatType() if array.dtype.kind == "f" else ir.IntType(8 * array.itemsize)
        return Pointer(builder.bitcast(data, element.as_pointer()), from_dtype(array.dtype))

    out, weights = pointer(np.zeros(NUM_ROWS * tile.PANEL, np.float32)), pointer(codes)
    rows = [out.at(builder, row * tile.PANEL) for row in range(NUM_ROWS)]
    sizes = I64(0), I64(NUM_INPUTS // tile.CHUNK), ir.IntType(1)(0)
    tile._emit_sums(builder, rows, (0, 1), pointer(x), I64(NUM_ROWS * tile.CHUNK), weights, weights, *sizes)
    builder.ret(builder.ptrtoint(out.address, I64))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, codemodel="small")
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("triple", "processor", "operand", "instruction"),
    [
        (ARM, "generic", np.float32, "fmla"),
        (ARM, "neoverse-v1", np.uint16, "bfdot"),
        (X86, "haswell", np.int16, "vpmaddwd"),
        (X86, "alderlake", np.int16, "vpdpwssd"),
        (X86, "skylake-avx512", np.int16, "vpmaddwd"),
        (X86, "icelake-server", np.int16, "vpdpwssd"),
        (X86, "znver4", np.uint16, "vdpbf16ps"),
    ],
)
def test_each_target_gets_its_dot_product(monkeypatch, triple, processor, operand, instruction):
    x, codes = np.zeros(NUM_ROWS * NUM_INPUTS, operand), np.zeros(NUM_INPUTS * tile.PANEL, np.uint8)
    assert instruction in compiled(monkeypatch, triple, processor, x, codes)


@pytest.mark.skipif(
    not all(map(shutil.which, ("qemu-aarch64", f"{ARM}-ld"))), reason="needs qemu-user and binutils for Arm"
)
@pytest.mark.parametrize(("processor", "operand"), [("generic", np.float32), ("neoverse-v1", np.uint16)])
def test_values_on_arm(monkeypatch, tmp_path, processor, operand):
    torch.manual_seed(0)
    weight = torch.arange(256).repeat(8)[torch.randperm(2048)].byte().view(reference.FP8).view(tile.PANEL, NUM_INPUTS)
    weight = weight.float().nan_to_num().to(reference.FP8)
    x = reference.quantize(torch.randn(NUM_ROWS, NUM_INPUTS))[0].float()
    monkeypatch.setitem(cpu.pack.__globals__, "operand_type", lambda _: operand)
    codes = cpu.pack(weight, torch.ones(tile.PANEL)).data[0, 0].numpy()
    chunks = x.view(NUM_ROWS, -1, tile.CHUNK).transpose(0, 1).contiguous()
    chunks = chunks if operand is np.float32 else chunks.bfloat16().view(torch.uint16)
    (tmp_path / "a.s").write_text(compiled(monkeypatch, ARM, processor, chunks.numpy(), codes) + WRITE_AND_EXIT)
    for command in (f"{ARM}-as -march=armv8.6-a+sve a.s -o a.o", f"{ARM}-ld a.o", "qemu-aarch64 -cpu max a.out"):
        output = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, check=True).stdout
    result = 256 * torch.frombuffer(bytearray(output), dtype=torch.float32).view(NUM_ROWS, -1)
    torch.testing.assert_close(result, x @ weight.float().T, rtol=1e-5, atol=0.2)
