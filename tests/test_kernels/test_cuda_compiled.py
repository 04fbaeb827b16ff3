"""What the kernels compile to on each generation of card. No GPU is needed.

The public operations run on CPU tensors under a driver that only names the card, and each launch compiles instead of
running. So the tiles, options and alignment hints are those of the product.
"""

import re
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

import recurring  # noqa: E402
from cgen_kernels import cuda  # noqa: E402
from cgen_kernels.cuda import card  # noqa: E402
from cgen_kernels.cuda.sample import NUM_SETTINGS  # noqa: E402
from cgen_kernels.types import FP8, GROUP_SIZE, Attention, Norm, Rows, Rule  # noqa: E402

# The least that a program may use on any card that runs this code: sm_86 and sm_89 have less than sm_80.
SHARED_KIB = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]+"
PTX_TYPES = {FP8: "e4m3", torch.bfloat16: "bf16", torch.float16: "f16"}


@pytest.fixture(params=[80, 89, 90, 100], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture
def compile_launches(capability, monkeypatch):
    """Calls an operation and returns the kernels that it would launch, having checked that each fits the card."""
    kernels = []
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # keys triton's cache, apart from any real device
        get_current_stream=lambda device: None,
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(card, "capability", lambda device: capability)

    def compile_launches(operation, *arguments, **options):
        kernels.clear()
        operation(*arguments, **options)
        for kernel in kernels:
            assert kernel.metadata.shared <= SHARED_KIB[capability] * 1024, kernel.name
            assert stack_bytes(kernel) == 0, f"{kernel.name} spills registers: {kernel.src.constants}"
            assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]), kernel.name
        return list(kernels)

    return compile_launches


def stack_bytes(kernel):
    cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def check_products(kernels, capability, dtype):
    """All of the kernels multiply `dtype` with the card's own instruction, and group a row's products alike."""
    for kernel in kernels:
        instructions = set(re.findall(MATRIX_INSTRUCTION, kernel.asm["ptx"]))
        assert re.search(r"cp\.async\.(cg\.shared\.global|bulk\.tensor)", kernel.asm["ptx"])
        if dtype == torch.float32:
            assert not instructions  # they would round to tf32
            continue
        name = PTX_TYPES[dtype]
        expected = {
            90: rf"wgmma.*\.f32\.{name}\.{name}",
            100: r"tcgen05.*kind::f8f6f4" if dtype == FP8 else r"tcgen05.*kind::f16",
        }.get(capability, rf"mma.*\.f32\.{name}\.{name}\.f32")
        assert instructions and all(re.match(expected, instruction) for instruction in instructions), instructions
    assert len({frozenset(re.findall(r"kWidth = \d+", kernel.asm["ttgir"])) for kernel in kernels}) == 1


def reduced_layouts(kernel):
    """How the input of each reduction is spread over threads, which sets the order of its additions."""
    code = kernel.asm["ttgir"]
    names = re.findall(r"tt\.reduce\.return[^\n]*\n\s*}\) : \(tensor<\w+, (#\w+)>", code)
    return [re.search(rf"^{name} = (.*)", code, re.M)[1] for name in names]


def empty_matrix(num_channels, num_inputs, dtype, *, gated=False, biased=False, grouped=False):
    scale, bias = (torch.empty(num_channels) if wanted else None for wanted in (dtype == FP8, biased))
    scale = torch.empty(num_channels, num_inputs // GROUP_SIZE) if grouped else scale
    return cuda.pack(torch.empty(num_channels, num_inputs, dtype=dtype), scale, bias, gated=gated)


@pytest.mark.parametrize(
    ("dtype", "num_channels", "num_inputs", "role", "row_counts"),
    [
        (FP8, 4096, 14336, "down", [1, 64, 128, 256, 1000]),
        (FP8, 28672, 4096, "gate_up", [1, 32, 64, 1000]),
        (FP8, 28672, 4096, "gate_up in blocks", [1, 1000]),
        (FP8, 6144, 4096, "qkv", [1, 1000]),
        (FP8, 960, 576, "qkv", [1, 1000]),
        (torch.bfloat16, 128257, 4096, "head", [1, 64, 1000]),
        (torch.bfloat16, 4096, 4096, "down", [1, 1000]),
        (torch.float16, 4096, 14336, "down", [1, 64, 1000]),
        (torch.float32, 4096, 14336, "down", [1, 1000]),
    ],
    ids=str,
)
def test_matmul(compile_launches, capability, dtype, num_channels, num_inputs, role, row_counts):
    options = {"gated": "gate_up" in role, "biased": role == "qkv", "grouped": "blocks" in role}
    matrix = empty_matrix(num_channels, num_inputs, dtype, **options)
    norm = Norm(torch.empty(num_inputs), 1e-5)
    products = []
    for num_rows in row_counts:
        x = torch.empty(num_rows, num_inputs)
        if role == "head":
            masks = torch.empty(num_rows, triton.cdiv(num_channels, 32), dtype=torch.int32)
            quantizer, product = compile_launches(cuda.head, x, matrix, norm, masks)
        else:
            options = {"residual": torch.empty(num_rows, num_channels)} if role == "down" else {"norm": norm}
            quantizer, product = compile_launches(cuda.linear, x, matrix, **options)
        products.append(product)
    check_products(products, capability, torch.float16 if dtype == FP8 and capability < card.ADA else dtype)
    if dtype == FP8:
        assert set(re.findall(r"\bdiv\.[\w.]*f32", quantizer.asm["ptx"])) == {"div.rn.f32"}
        assert ("cvt.rn.satfinite.e4m3x2" in quantizer.asm["ptx"]) == (capability >= card.ADA)


def test_experts(compile_launches, capability):
    bank = cuda.bank([empty_matrix(1536, 2048, FP8, gated=True, grouped=True)] * 2)
    _, product = compile_launches(cuda.linear_each, torch.empty(8, 2048), bank, torch.empty(8, dtype=torch.int64))
    check_products([product], capability, torch.float16 if capability < card.ADA else FP8)


@pytest.mark.parametrize("capability", [card.ADA, card.HOPPER], ids="sm_{}".format)
def test_fp8_sums_leave_the_tensor_core_at_every_step(compile_launches):
    _, product = compile_launches(cuda.linear, torch.empty(1, 4096), empty_matrix(28672, 4096, FP8))
    loop = re.search(r"^(\$L__BB\w+):[^\n]*Inner Loop Header.*bra(?:\.uni)?\s+\1;", product.asm["ptx"], re.S | re.M)[0]
    per_thread = 2 * 64 * 16 // (32 * product.metadata.num_warps)
    assert len(re.findall(r"\b(?:add|fma)(?:\.rn)?\.f32", loop)) >= per_thread


@pytest.mark.parametrize(
    ("dtype", "attention"),
    [
        (torch.bfloat16, Attention(0, 32, 8, 128)),
        (torch.float16, Attention(0, 14, 2, 64, 4096, Norm(torch.empty(64), 1e-6), Norm(torch.empty(64), 1e-6))),
        (torch.float32, Attention(0, 9, 3, 64)),
    ],
    ids=["flagship", "normed and windowed", "fp32"],
)
def test_attention(compile_launches, capability, dtype, attention):
    cache = cuda.new_cache(1, cuda.cache_size(attention), dtype, torch.device("cpu"))
    products = []
    for num_rows in [1, 1000]:
        positions, starts, tables = (torch.empty(shape, dtype=torch.int32) for shape in [num_rows, 2, (1, 1, 64)])
        angles = torch.empty(num_rows, attention.head_dim // 2)
        qkv = torch.empty(num_rows, attention.num_inputs)
        rows = Rows(positions, starts, tables, angles, angles, num_rows)
        _, product, *_ = compile_launches(cuda.attend, qkv, attention, rows, cache)
        products.append(product)
    # Wide heads come in tiles too small for the instructions of Hopper and Blackwell.
    check_products(products, capability if attention.head_dim <= 128 else card.ADA, dtype)
    few, many = map(reduced_layouts, products)
    assert few and few == many


@pytest.mark.parametrize("rule", Rule)
def test_recurrence(compile_launches, rule):
    layer = recurring.layer(rule, 32, 128, 128)
    kernels = compile_launches(recurring.whole, cuda, layer, torch.empty(2, layer.num_inputs))
    assert len(kernels) == (1 if rule is Rule.CONVOLUTION else 3)


@pytest.mark.parametrize("capability", [120], ids="sm_{}".format)
def test_each_kernel_on_a_card_with_adas_tiles_and_overlapping_launches(compile_launches, capability):
    test_matmul(compile_launches, capability, FP8, 28672, 4096, "gate_up", [1, 1000])
    test_matmul(compile_launches, capability, torch.bfloat16, 128257, 4096, "head", [1])
    test_attention(compile_launches, capability, torch.bfloat16, Attention(0, 32, 8, 128))
    test_recurrence(compile_launches, Rule.DELTA)
    test_sample(compile_launches)


@pytest.mark.parametrize("capability", [card.HOPPER], ids="sm_{}".format)
def test_the_rarer_settings_of_a_sublayer(compile_launches, capability):
    wide = Attention(0, 16, 4, 256, 8192, None, None, range(32), 0.1, 50.0, torch.empty(16), True, True)
    test_attention(compile_launches, capability, torch.bfloat16, wide)
    latent = Attention(0, 128, 1, 576, angles=range(0), latent_dim=512)
    test_attention(compile_launches, capability, torch.bfloat16, latent)
    matrix = replace(empty_matrix(512, 256, FP8, gated=True), max_input=9.0, has_binary_scales=True, has_gelu=True)
    x = torch.empty(1, 256)
    assert len(compile_launches(cuda.linear, x, matrix) + compile_launches(cuda.add_normed, x, Norm(x[0], 0.1), x)) == 3


def test_sample(compile_launches):
    settings = torch.empty(1, NUM_SETTINGS, dtype=torch.int32)
    (kernel,) = compile_launches(cuda.sample, torch.empty(1, 128256), settings)
    assert not re.search(r"\batom\.", kernel.asm["ptx"])  # atomics would add in a changing order
