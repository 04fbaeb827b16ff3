"""The Triton kernels against the reference: on the GPU if there is one, or else in the interpreter.

The interpreter needs its own process, which test_cuda.py starts.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import pad

from triton_device import DEVICE, ON_GPU, needs_gpu

# isort: split
import recurring
from cgen_kernels import cuda, reference
from cgen_kernels.cuda import card
from cgen_kernels.cuda.quantize import quantize
from cgen_kernels.types import BLOCK_SIZE, FP8, FP8_MAX, GROUP_SIZE, Attention, Norm, Rows, Rule

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
# Tensor cores add FP8 products in a short format; the interpreter does not.
TOLERANCE = 1e-3 if ON_GPU else 1e-4
FP8_VALUES = torch.arange(0x7F, dtype=torch.uint8).view(FP8).float()


def on_gpu(*cases):
    return list(cases) if ON_GPU else []


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[FP8, "widened FP8", *FLOATS], ids=str)
def weight_type(request, monkeypatch):
    """Each type of weights. Any card can run Ampere's way of multiplying FP8."""
    if request.param != "widened FP8":
        return request.param
    monkeypatch.setattr(card, "capability", lambda device: card.AMPERE)
    return FP8


def move(value, device=DEVICE):
    if isinstance(value, Norm | Attention | Rows):
        return type(value)(**{name: move(field, device) for name, field in vars(value).items()})
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def error(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm())


def random_norm(width):
    return Norm(torch.rand(width) + 0.5, 1e-2)


def random_matrices(num_outputs, num_inputs, dtype, *, gated=False, biased=False, scheme="dynamic"):
    """The same weights packed by the backend and by the reference."""
    weight = torch.randn(num_outputs * (1 + gated), num_inputs) * num_inputs**-0.5
    weight, scale = reference.quantize(weight) if dtype == FP8 else (weight.to(dtype), None)
    if scheme == "block":
        scale = scale[:, None] * (0.5 + torch.rand(len(weight), -(-num_inputs // GROUP_SIZE)))
    parts = weight, scale, torch.randn(len(weight)) if biased else None
    options = {"gated": gated, "input_scale": 0.004 if scheme == "static" else None}  # low enough to clip some inputs
    return cuda.pack(*map(move, parts), **options), reference.pack(*parts, **options)


@pytest.mark.parametrize("dtype", [torch.float16, *([FP8] if card.capability(DEVICE) >= card.ADA else [])], ids=str)
def test_quantize_gives_the_codes_of_the_reference(dtype):
    ties = (FP8_VALUES[1:] + FP8_VALUES[:-1]) / 2
    edges = torch.cat([FP8_VALUES, ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    edges = torch.cat([edges, -edges])
    x = torch.stack([edges, edges * 0, *(torch.randn_like(edges) * size for size in (1e-9, 1e-3, 1, 1e20))])
    codes, scales = quantize(move(x), None, random_matrices(1, len(edges), FP8)[0], dtype)
    expected_codes, expected_scales = reference.quantize(x)
    assert torch.equal(scales.cpu()[:, 0], expected_scales)
    assert torch.equal(codes.cpu().float(), pad(expected_codes.float(), (0, codes.shape[1] - len(edges))))


def test_every_fp8_weight_keeps_its_value(weight_type):
    weight = torch.zeros(2 * len(FP8_VALUES), 16)
    weight[:, 0] = torch.cat([FP8_VALUES, -FP8_VALUES])
    scale = torch.ones(1, device=DEVICE).expand(len(weight)) if weight_type == FP8 else None
    result = cuda.linear(move(torch.eye(1, 16) * FP8_MAX), cuda.pack(move(weight.to(weight_type)), scale))
    assert torch.equal(result.cpu()[0], weight[:, 0] * FP8_MAX)


@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs", "extras"),
    [
        (1, 16, 16, ""),
        (5, 80, 576, "norm bias"),
        (3, 48, 2192, "norm gated bias residual"),
        (20, 70, 2048, "residual"),
        (130, 80, 2192, "norm gated bias residual"),
        *(
            (num_rows, *layer)
            for num_rows in on_gpu(16, 100, 300)
            for layer in [(6144, 4096, "norm"), (14336, 4096, "norm gated"), (4096, 14336, "residual")]
        ),
    ],
)
def test_linear_matches_the_reference(weight_type, num_rows, num_outputs, num_inputs, extras):
    matrix, plain = random_matrices(
        num_outputs, num_inputs, weight_type, gated="gated" in extras, biased="bias" in extras
    )
    x = torch.randn(num_rows, num_inputs) * (torch.rand(num_rows, 1) + 0.1)
    norm = random_norm(num_inputs) if "norm" in extras else None
    residual = torch.randn(num_rows, num_outputs) if "residual" in extras else None
    result = cuda.linear(move(x), matrix, norm=move(norm), residual=move(residual))
    assert error(result, reference.linear(x, plain, norm=norm, residual=residual)) < TOLERANCE


@pytest.mark.parametrize(
    ("num_outputs", "num_inputs", "gated"),
    [(24, 3216, True), *on_gpu((4096, 4096, False), (4096, 14336, False), (14336, 4096, True))],
)
def test_a_linear_row_is_the_same_in_any_pass(weight_type, num_outputs, num_inputs, gated):
    matrix, _ = random_matrices(num_outputs, num_inputs, weight_type, gated=gated, biased=True)
    num_rows = 1100 if ON_GPU else 130
    x, residual = move(torch.randn(num_rows, num_inputs)), move(torch.randn(num_rows, num_outputs))
    norm = move(random_norm(num_inputs)) if ON_GPU else None  # the interpreter is slow, and takes a row at a time
    whole = cuda.linear(x, matrix, norm=norm, residual=residual.clone())
    for part in [slice(129, 130), slice(3, 8), slice(50, 70), *on_gpu(*(slice(1, 2**n) for n in range(6, 10)))]:
        assert torch.equal(cuda.linear(x[part], matrix, norm=norm, residual=residual[part].clone()), whole[part])


@pytest.mark.parametrize("weight_type", [FP8, "widened FP8"], ids=str, indirect=True)
@pytest.mark.parametrize("scheme", ["static", "block"])
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs", "gated"),
    [(3, 40, 48, False), (18, 48, 2192, True), *on_gpu((300, 4096, 14336, False), (300, 14336, 4096, True))],
)
def test_static_and_block_scales(weight_type, scheme, num_rows, num_outputs, num_inputs, gated):
    matrix, plain = random_matrices(num_outputs, num_inputs, weight_type, gated=gated, biased=True, scheme=scheme)
    x, norm = torch.randn(num_rows, num_inputs) * torch.linspace(0.01, 3, num_inputs), random_norm(num_inputs)
    whole = cuda.linear(move(x), matrix, norm=move(norm))
    assert error(whole, reference.linear(x, plain, norm=norm)) < TOLERANCE
    for part in [slice(1, 2), slice(1, 40)]:
        assert torch.equal(cuda.linear(move(x[part]), matrix, norm=move(norm)), whole[part])


@pytest.mark.parametrize("setting", [{"max_input": 1.5}, {"has_binary_scales": True}, {"has_gelu": True}], ids=str)
def test_linear_follows_a_setting(setting):
    scheme = "block" if "has_binary_scales" in setting else "dynamic"
    matrix, plain = (replace(each, **setting) for each in random_matrices(40, 256, FP8, gated=True, scheme=scheme))
    x = torch.randn(3, 256)
    x[0] *= 7 / x[0].abs().max()  # a scale that is a power of two already
    assert error(cuda.linear(move(x), matrix), reference.linear(x, plain)) < TOLERANCE


def test_a_norm_before_the_residual():
    (x, residual), norm = torch.randn(2, 3, 40), random_norm(40)
    assert error(cuda.add_normed(*map(move, (x, norm, residual))), reference.add_normed(x, norm, residual)) < 1e-6


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("sizes", [(4, 12, 16), *on_gpu((32, 128, 128))])
def test_a_recurrence_matches_the_reference_however_it_is_cut_and_taken_back(rule, sizes):
    layer, plain = (recurring.layer(rule, *sizes, device) for device in (DEVICE, "cpu"))
    x = torch.randn(12, layer.num_inputs)
    whole = recurring.whole(cuda, layer, move(x))
    assert error(whole, recurring.whole(reference, plain, x)) < 1e-5
    assert torch.equal(recurring.in_passes(cuda, layer, move(x)), whole)


@pytest.mark.parametrize(
    ("num_rows", "vocabulary", "width"), [(3, 131, 64), (2, 97, 1024), *on_gpu((4, 128256, 4096), (150, 49153, 576))]
)
def test_head_masks_the_same_tokens_as_the_reference(num_rows, vocabulary, width):
    matrix, plain = random_matrices(vocabulary, width, torch.bfloat16)
    x, norm = torch.randn(num_rows, width), random_norm(width)
    masks = torch.randint(-(2**31), 2**31, (num_rows, -(-vocabulary // 32)), dtype=torch.int32)
    logits = cuda.head(move(x), matrix, move(norm)).cpu()
    assert error(logits, reference.head(x, plain, norm)) < TOLERANCE
    forbidden = reference.head(x, plain, norm, masks).isinf()
    masked = cuda.head(move(x), matrix, move(norm), move(masks)).cpu()
    assert torch.equal(masked, logits.masked_fill(forbidden, -torch.inf))


def test_head_takes_a_pass_that_needs_no_logits():
    matrix, _ = random_matrices(131, 64, torch.bfloat16)
    assert cuda.head(move(torch.empty(0, 64)), matrix, move(random_norm(64))).shape == (0, 131)


@pytest.mark.parametrize("gated", [False, True])
def test_each_row_gets_the_bits_of_the_matrix_that_it_chose(weight_type, gated):
    scheme = "block" if weight_type == FP8 and gated else "dynamic"
    matrices = [random_matrices(70, 300, weight_type, gated=gated, biased=True, scheme=scheme)[0] for _ in range(3)]
    x, choices = move(torch.randn(4, 300)), [2, 0, 2, 1]
    expected = torch.cat([cuda.linear(row[None], matrices[choice]) for row, choice in zip(x, choices, strict=True)])
    assert torch.equal(cuda.linear_each(x, cuda.bank(matrices), move(torch.tensor(choices))), expected)
    assert cuda.bank([*matrices, random_matrices(70, 300, weight_type, gated=gated)[0]]) is None


@pytest.mark.parametrize("gated", [False, True])
def test_unpack_undoes_pack(weight_type, gated):
    matrix, plain = random_matrices(131, 300, weight_type, gated=gated)
    assert torch.equal(cuda.unpack(matrix).data.cpu().float(), plain.data.float())


def test_embed_reads_a_packed_matrix():
    matrix, plain = random_matrices(131, 64, torch.bfloat16)
    tokens = torch.tensor([130, 0, 7, 7], dtype=torch.int32)
    assert torch.equal(cuda.embed(move(tokens), matrix).cpu(), reference.embed(tokens, plain))


def make_rows(spans, tables, head_dim):
    """A pass that holds the positions `range(*span)` of each sequence."""
    positions = torch.cat([torch.arange(*span, dtype=torch.int32) for span in spans])
    lengths = [end - start for start, end in spans]
    angles = positions[:, None].double() * 1e4 ** -torch.linspace(0, 1, head_dim // 2)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return Rows(
        positions,
        starts,
        torch.stack([tables, tables.flip(1)]),
        angles.cos().float(),
        angles.sin().float(),
        max(lengths),
    )


def random_cache(attention, num_sequences, num_tokens, dtype):
    """A cache full of leftovers, and shuffled block tables."""
    table_length = -(-num_tokens // BLOCK_SIZE)
    num_blocks = num_sequences * table_length
    cache = cuda.new_cache(num_blocks, attention.start + cuda.cache_size(attention), dtype, torch.device("cpu"))
    return cache.normal_(), torch.randperm(num_blocks, dtype=torch.int32).view(num_sequences, table_length)


def random_qkv(attention, num_rows):
    return torch.randn(num_rows, attention.num_inputs)


FLAGSHIP = Attention(64, 32, 8, 128)
LAYERS = {
    "grouped": (Attention(64, 6, 2, 16, angles=range(2, 5), is_gated=True), torch.bfloat16),
    "normed": (
        Attention(0, 2, 2, 48, None, Norm(torch.linspace(1, 2, 48), 0.1), Norm(torch.linspace(2, 0, 48), 0.3)),
        torch.float16,
    ),
    "windowed": (Attention(64, 5, 1, 32, window=40, table=1), torch.float32),
    "latent": (Attention(0, 3, 1, 40, angles=range(0), latent_dim=32), torch.float32),
    **dict(on_gpu(("flagship", (FLAGSHIP, torch.bfloat16)), ("wide", (Attention(0, 8, 4, 256, 300), torch.bfloat16)))),
    **dict(on_gpu(("deepseek", (Attention(0, 128, 1, 576, angles=range(0), latent_dim=512), torch.bfloat16)))),
}
ATTENTION_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "spans",
    [
        [(0, 3)],
        [(0, 1), (254, 259), (600, 601)],
        [(240, 275), (0, 2), (530, 531)],
        *on_gpu([(0, 1000)], [(8000, 8001), (100, 116)]),
    ],
    ids=str,
)
def test_attend_matches_the_reference(layer, spans):
    attention, dtype = LAYERS[layer]
    cache, tables = random_cache(attention, len(spans), max(end for _, end in spans), dtype)
    rows = make_rows(spans, tables, attention.head_dim)
    qkv, written = random_qkv(attention, len(rows.positions)), move(cache)
    result = cuda.attend(move(qkv), move(attention), move(rows), written)
    assert error(result, reference.attend(qkv, attention, rows, cache)) < ATTENTION_TOLERANCE[dtype]
    torch.testing.assert_close(written.cpu(), cache)


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_is_the_same_however_a_sequence_is_split(layer):
    attention, dtype = LAYERS[layer]
    cuts = [0, 300, 301, 509, 514, 900, 916, 1100] if ON_GPU else [490, 491, 509, 514, 526]
    cache, tables = random_cache(attention, 2, cuts[-1], dtype)
    qkv, neighbour = random_qkv(attention, cuts[-1]), random_qkv(attention, 1)

    def attend(qkv, spans, tables, cache):
        return cuda.attend(move(qkv), move(attention), move(make_rows(spans, tables, attention.head_dim)), cache)

    whole = attend(qkv[cuts[0] :], [(cuts[0], cuts[-1])], tables[1:], move(cache))
    cache = move(cache)
    parts = [
        attend(torch.cat([neighbour, qkv[slice(*span)]]), [(7, 8), span], tables, cache)[1:] for span in pairwise(cuts)
    ]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("span", [(28, 32), (0, 35)], ids=str)
def test_attend_follows_chunks_a_cap_and_sinks(span):
    attention = Attention(0, 2, 1, 16, 30, None, None, range(0), 0.4, 1.5, torch.tensor([-1.0, 3.0]), is_chunked=True)
    cache, tables = random_cache(attention, 1, span[1], torch.float32)
    qkv, rows = random_qkv(attention, span[1] - span[0]), make_rows([span], tables, 16)
    assert (
        error(cuda.attend(*map(move, (qkv, attention, rows, cache))), reference.attend(qkv, attention, rows, cache))
        < 1e-5
    )


@pytest.mark.parametrize("length", [2, 40])
def test_a_sequence_without_rows_changes_nothing(length):
    attention, dtype = LAYERS["grouped"]
    cache, tables = random_cache(attention, 2, 300, dtype)
    qkv, caches = random_qkv(attention, length), [move(cache), move(cache)]
    span = (255, 255 + length)
    alone = cuda.attend(move(qkv), attention, move(make_rows([span], tables[:1], 16)), caches[0])
    rows = make_rows([span, (0, 0)], tables, 16)
    rows.query_starts[-1] = 0  # as the engine pads
    padded = cuda.attend(move(qkv), attention, move(rows), caches[1])
    assert torch.equal(padded, alone) and torch.equal(*caches)


def test_attend_reaches_blocks_past_the_range_of_int32():
    attention = Attention(0, 1, 1, 16)
    small, tables = random_cache(attention, 1, BLOCK_SIZE, torch.bfloat16)
    far_block = 2**31 // small[0].numel() + 1
    large = torch.empty(far_block + 1, *small.shape[1:], dtype=small.dtype, device=DEVICE)  # untouched pages are free
    large[far_block] = small[0]
    qkv = random_qkv(attention, 2)
    far = cuda.attend(move(qkv), attention, move(make_rows([(3, 5)], tables + far_block, 16)), large)
    near = cuda.attend(move(qkv), attention, move(make_rows([(3, 5)], tables, 16)), move(small))
    assert torch.equal(far, near)


@needs_gpu
def test_a_cuda_graph_replays_a_step_on_new_inputs():
    cache, tables = map(move, random_cache(FLAGSHIP, 1, 1024, torch.bfloat16))
    rows, norm = move(make_rows([(100, 102)], tables, 128)), move(random_norm(4096))
    embedding, qkv = random_matrices(1000, 4096, torch.bfloat16)[0], random_matrices(6144, 4096, FP8)[0]
    tokens = move(torch.tensor([1, 2], dtype=torch.int32))

    def step():
        x = cuda.linear(cuda.embed(tokens, embedding), qkv, norm=norm)
        return cuda.head(cuda.attend(x, FLAGSHIP, rows, cache), embedding, norm)

    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    tokens += 5
    rows.positions.add_(700)
    graph.replay()
    assert torch.equal(logits, step())
