import dataclasses
import importlib
import itertools
import os
import platform
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch

import recurring
from cgen_kernels import backend, cpu, reference
from cgen_kernels.cpu import target, team
from cgen_kernels.cpu.operands import operand_type
from cgen_kernels.types import BLOCK_SIZE, FP8, GROUP_SIZE, Attention, Norm, Rows, Rule, Sublayer

KINDS = [FP8, "static", "blocks", torch.bfloat16, torch.float16, torch.float32]
HAS_INTEGERS = operand_type(np.empty(0, np.uint8)) is np.int16  # which round the smallest FP8 numbers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def both(num_channels, num_inputs, kind, bias=False, gated=False):
    weight = torch.randn(num_channels, num_inputs) / num_inputs**0.5
    weight, scale = reference.quantize(weight) if kind in (FP8, "static", "blocks") else (weight.to(kind), None)
    if kind == "blocks":
        scale = scale[:, None] * (torch.rand(num_channels, -(-num_inputs // GROUP_SIZE)) + 0.5)
    input_scale = 0.013 if kind == "static" else None  # small enough that some inputs are clamped
    bias = torch.randn(num_channels) if bias else None
    return [backend.pack(weight, scale, bias, gated=gated, input_scale=input_scale) for backend in (cpu, reference)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("num_channels", "num_inputs"), [(192, 576), (70, 40), (66, 131), (2, 1)])
@pytest.mark.parametrize(
    ("bias", "gated", "residual"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_linear_matches_the_reference(kind, num_channels, num_inputs, bias, gated, residual):
    ours, theirs = both(num_channels, num_inputs, kind, bias, gated)
    limit = 3e-4 if HAS_INTEGERS and ours.is_fp8 else 1e-5
    for num_rows in [*range(1, 15), 50]:
        x = torch.randn(num_rows, num_inputs) * 3
        extra = torch.randn(num_rows, ours.num_outputs) if residual else None
        expected = reference.linear(x, theirs, residual=extra)
        assert error(cpu.linear(x, ours, residual=extra), expected) < limit


@pytest.mark.parametrize(("kind", "limit"), [(FP8, 1e-3), ("static", 1e-3), ("blocks", 1e-3), (torch.float32, 1e-6)])
@pytest.mark.parametrize("width", [256, 40])
def test_linear_norms_its_input(kind, limit, width):
    ours, theirs = both(64, width, kind)
    x, norm = torch.randn(9, width) * 0.01, Norm(torch.randn(width), 1e-5)
    assert error(cpu.linear(x, ours, norm=norm), reference.linear(x, theirs, norm=norm)) < limit


@pytest.mark.parametrize("kind", [FP8, "blocks"])
@pytest.mark.parametrize("setting", [{"max_input": 1.5}, {"has_binary_scales": True}, {"has_gelu": True}], ids=str)
def test_linear_follows_a_setting(kind, setting):
    x, plain = torch.randn(5, 256), both(128, 256, kind, gated=True)
    x[0] *= 7 / x[0].abs().max()  # a scale that is a power of two already
    ours, theirs = (dataclasses.replace(matrix, **setting) for matrix in plain)
    expected = reference.linear(x, theirs)
    assert error(cpu.linear(x, ours), expected) < 3e-4 < 0.01 < error(cpu.linear(x, plain[0]), expected)


def test_every_fp8_code_is_widened_and_every_tie_rounded_exactly():
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().sort().values
    widened = cpu.linear(448 * torch.eye(256), cpu.pack(values.diag().to(FP8), torch.ones(256))).diag() / 448
    assert ((widened - values).abs() <= (values.abs() < 1 / 4) * HAS_INTEGERS / 64).all()

    ties = torch.cat([(values[1:] + values[:-1]) / 2, torch.tensor([448.0])])
    x = torch.stack([ties, ties.nextafter(ties * 2).clamp(max=448), ties * 1e-12, ties * 0])
    codes, scale = reference.quantize(x)
    spread = torch.nn.functional.pad(x[..., None], (0, 255)).flatten(1)  # so that no two share a span
    weight = torch.nn.functional.pad(torch.eye(256)[..., None], (0, 255)).flatten(1).to(FP8)
    assert torch.equal(cpu.linear(spread, cpu.pack(weight, torch.ones(256))), codes.float() * scale[:, None])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow_and_nan_is_not_lost(sign):
    matrix = cpu.pack(torch.full((64, 4096), 448.0).to(FP8), torch.ones(64))
    x = sign * 448 * (torch.arange(4096) % 256 < torch.arange(1, 257)[:, None]).float()
    assert torch.equal(cpu.linear(x, matrix), (448 * x.sum(1, keepdim=True)).expand(-1, 64))
    x[0, 700] = torch.nan
    assert cpu.linear(x[:2], matrix).isnan().all(1).tolist() == [True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_the_same_in_any_batch(kind):
    matrix, _ = both(256, 320, kind, gated=True)
    x, norm = torch.randn(40, 320), Norm(torch.randn(320), 1e-5)
    whole = cpu.linear(x, matrix, norm=norm)
    for num_rows in range(1, 27):
        assert torch.equal(cpu.linear(x[3 : 3 + num_rows], matrix, norm=norm), whole[3 : 3 + num_rows])


def test_a_large_input_costs_only_its_own_group_its_precision():
    x = torch.cat([torch.full((1, GROUP_SIZE), 448e6), torch.full((1, GROUP_SIZE), 448.0)], dim=1)
    matrix = cpu.pack(torch.eye(2 * GROUP_SIZE).to(FP8), torch.ones(2 * GROUP_SIZE, 2))
    torch.testing.assert_close(cpu.linear(x, matrix), x)


def test_a_matrix_is_freed_and_leaves_nothing_to_the_next_one_in_its_place():
    for num_inputs in range(32, 320, 32):
        x, matrix = torch.ones(1, num_inputs), cpu.pack(torch.ones(64, num_inputs))
        assert cpu.linear(x, matrix).unique().tolist() == [num_inputs]
        data = weakref.ref(matrix.data)
        del matrix
        assert data() is None


@pytest.mark.parametrize("kind", ["static", "blocks"])
def test_a_quantized_head_is_masked(kind):
    ours, theirs = both(201, 300, kind)
    x, norm = torch.randn(15, 300), Norm(torch.ones(300), 1e-5)
    masks = torch.randint(-(2**31), 2**31, (15, 7)).int()
    masks[:, 1:4] = 0
    torch.testing.assert_close(
        cpu.head(x, ours, norm, masks), reference.head(x, theirs, norm, masks), atol=2e-2, rtol=0
    )


@pytest.mark.parametrize("vocabulary", [256, 201])
def test_head_masks_and_embedding_share_one_matrix(vocabulary):
    ours, theirs = both(vocabulary, 72, torch.bfloat16)
    x, norm = torch.randn(15, 72), Norm(torch.ones(72), 1e-5)
    masks = torch.randint(-(2**31), 2**31, (15, -(-vocabulary // 32))).int()
    masks[:, 2:4] = 0
    masks[0], masks[1] = 0, -1
    logits = cpu.head(x, ours, norm, masks)
    torch.testing.assert_close(logits, reference.head(x, theirs, norm, masks), atol=1e-2, rtol=0)
    assert torch.equal(logits[1], cpu.head(x, ours, norm)[1])
    tokens = torch.randperm(vocabulary).int()
    assert torch.equal(cpu.embed(tokens, ours), reference.embed(tokens, theirs))


def attend_in_passes(backend, sequences, attention, dtype, pass_sizes):
    """Each sequence's results, feeding `pass_sizes[i]` rows of sequence i to each pass."""
    num_blocks = max(map(len, sequences)) // BLOCK_SIZE + 1
    tables = torch.randperm(2 * len(sequences) * num_blocks).int().view(2, len(sequences), -1)
    cache = backend.new_cache(
        tables.numel(), attention.start + backend.cache_size(attention), dtype, torch.device("cpu")
    )
    angles = torch.arange(num_blocks * BLOCK_SIZE)[:, None] * torch.logspace(0, -3, attention.used_angles.stop)
    cos, sin = angles.cos(), angles.sin()
    pending = [list(torch.arange(len(qkv)).split(size)) for qkv, size in zip(sequences, pass_sizes, strict=True)]
    results = [[] for _ in sequences]
    while active := [i for i, passes in enumerate(pending) if passes]:
        spans = [pending[i].pop(0) for i in active]
        lengths, positions = [len(span) for span in spans], torch.cat(spans)
        starts = torch.tensor([0, *lengths]).cumsum(0).int()
        rows = Rows(positions.int(), starts, tables[:, active], cos[positions], sin[positions], max(lengths))
        qkv = torch.cat([sequences[i][span] for i, span in zip(active, spans, strict=True)])
        for i, result in zip(active, backend.attend(qkv, attention, rows, cache).split(lengths), strict=True):
            results[i].append(result)
    return torch.cat([piece for pieces in results for piece in pieces])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-6), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window", "normed"),
    [(2, 2, 64, None, False), (7, 1, 128, None, True), (6, 2, 20, 45, True), (2, 1, 32, 300, False)],
)
def test_attention_matches_the_reference_however_it_is_cut(
    dtype, limit, num_heads, num_kv_heads, head_dim, window, normed
):
    norms = [Norm(torch.rand(head_dim) + 0.5, 1e-6) if normed else None for _ in range(2)]
    attention = Attention(64, num_heads, num_kv_heads, head_dim, window, *norms, table=1)
    sequences = [torch.randn(length, (num_heads + 2 * num_kv_heads) * head_dim) for length in (610, 1, 70)]
    whole = attend_in_passes(cpu, sequences, attention, dtype, [610, 1, 70])
    assert error(whole, attend_in_passes(reference, sequences, attention, dtype, [200, 1, 70])) < limit
    for sizes in ([1, 1, 9], [101, 1, 1]):
        assert torch.equal(attend_in_passes(cpu, sequences, attention, dtype, sizes), whole)


@pytest.mark.parametrize(
    "settings",
    [
        {"angles": range(3, 8), "is_gated": True, "scale": 0.4},
        {"angles": range(0), "window": 100, "is_chunked": True, "cap": 1.5, "sinks": torch.linspace(-3, 5, 4)},
        {"angles": range(0), "latent_dim": 40, "head_dim": 72, "num_kv_heads": 1},
    ],
    ids=["gated", "chunked", "latent"],
)
def test_attention_follows_its_settings(settings):
    attention = dataclasses.replace(Attention(0, 4, 2, 24), **settings)
    sequences = [torch.randn(length, attention.num_inputs) for length in (330, 5)]
    whole = attend_in_passes(cpu, sequences, attention, torch.float32, [330, 5])
    assert error(whole, attend_in_passes(reference, sequences, attention, torch.float32, [330, 5])) < 2e-6
    assert torch.equal(attend_in_passes(cpu, sequences, attention, torch.float32, [7, 1]), whole)


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("sizes", [(4, 20, 32), (6, 128, 128)])
def test_a_recurrence_matches_the_reference_however_it_is_cut_and_taken_back(rule, sizes):
    layer = recurring.layer(rule, *sizes)
    x = torch.randn(12, layer.num_inputs)
    whole, expected = (recurring.whole(backend, layer, x) for backend in (cpu, reference))
    assert error(whole, expected) < 1e-5
    assert torch.equal(recurring.in_passes(cpu, layer, x), whole)
    assert torch.equal(recurring.in_passes(reference, layer, x), expected)


def test_a_norm_before_the_residual_takes_any_width():
    (x, residual), norm = torch.randn(2, 3, 40), Norm(torch.randn(40), 0.1)
    torch.testing.assert_close(cpu.add_normed(x, norm, residual.clone()), reference.add_normed(x, norm, residual))


@pytest.mark.parametrize("rule", Rule)
def test_a_fused_stack_equals_its_separate_operations_on_any_number_of_threads(rule):
    kinds, recurrence = itertools.cycle([FP8, "blocks", "static"]), recurring.layer(rule)
    if rule is Rule.CONVOLUTION:
        recurrence = dataclasses.replace(recurrence, taps=recurrence.taps[:, :128].contiguous())

    def sublayer(mixer, output_norm=None):
        expand = both(mixer.num_inputs if mixer else 256, 320, next(kinds), bias=True, gated=not mixer)[0]
        return Sublayer(Norm(torch.randn(320), 1e-5), expand, mixer, both(320, 128, next(kinds))[0], output_norm)

    mixers = Attention(0, 4, 2, 32), None, recurrence, Attention(0, 4, 2, 32, table=1)
    sublayers = [*map(sublayer, mixers), sublayer(None, Norm(torch.randn(320), 1e-5))]
    assert cpu.fuse(sublayers)
    x, angles = torch.randn(40, 320), torch.randn(40, 16)
    places = torch.arange(40).int(), torch.tensor([0, 40]).int(), torch.tensor([[[1, 0]], [[2, 3]]]).int()
    seats = recurring.rows([(0, 40)], [[0, 0, 0, 39]], recurring.stores(recurrence, 1)).seats
    rows, results = Rows(*places, angles.cos(), angles.sin(), 40, seats), []
    for kernels, num_threads in [(SimpleNamespace(**vars(cpu) | {"fuse": reference.fuse}), 1), (cpu, 1), (cpu, 64)]:
        cpu.use_threads(num_threads)
        cache = cpu.new_cache(4, cpu.cache_size(mixers[0]), torch.bfloat16, x.device)
        results.append(backend.stack(kernels, sublayers)(x.clone(), rows, cache))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_a_team_rests_while_its_waits_cost_more_than_it_saves(monkeypatch):
    now, sizes = [1.0], []

    def product(num_threads, progress, work, wait):
        sizes.append((num_threads, numba.get_num_threads()))
        progress[-3:] = work + wait, 0, work
        now[0] += (work + wait) / 1e6

    product.overloads = {}
    monkeypatch.setattr(team, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setattr(numba, "set_num_threads", lambda count: setattr(product, "count", count))
    monkeypatch.setattr(numba, "get_num_threads", lambda: product.count)
    monkeypatch.setattr(numba, "threading_layer", lambda: "omp")
    monkeypatch.setattr(team, "_team", team._Team())
    cpu.use_threads(2)
    for wait in [5] * 500 + [20_000] + [5] * 500:  # microseconds; one hiccup is no reason
        team.launch(product, 1, 100, wait)
    assert set(sizes) == {(2, 2)}
    for _ in range(30):
        team.launch(product, 1, 100, 3000)
    assert sizes[-1] == (1, 1)
    now[0] += 1
    team.launch(product, 1, 100, 5)
    assert sizes[-1] == (2, 2)


def test_kernels_time_their_work_within_their_region(monkeypatch):
    shares = []
    monkeypatch.setattr(team._Team, "account", lambda self, seconds, share: shares.append(share))
    for _ in range(2):  # a launch that compiles is not counted
        shares.clear()
        cpu.use_threads(2)
        cpu.linear(torch.ones(1, 32), cpu.pack(torch.ones(64, 32)))
    assert len(shares) == 2 * (team._team.size > 1) and all(0 <= share <= 1 for share in shares)


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Gives a small kernel as a new process would see it, with its compiled code in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (tmp_path / "small.py").write_text("import numba\ndef double(x):\n for i in numba.prange(1):\n  x[i] *= 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "small", raising=False)
    return lambda: target.kernel(importlib.import_module("small").double)


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_rebuilt(new_kernel, tmp_path, ending):
    x = np.ones(1)
    new_kernel()(x)
    (file,) = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(file.read_bytes()[:40])
    kernels = new_kernel(), new_kernel()
    for kernel in kernels:
        kernel(x)
    assert x[0] == 8 and [len(kernel.stats.cache_hits) for kernel in kernels] == [0, 1]


def test_a_change_to_any_source_makes_the_cache_stale(new_kernel, monkeypatch):
    new_kernel()(np.ones(1))
    monkeypatch.setattr(target, "_STAMP", "changed")
    (kernel := new_kernel())(np.ones(1))
    assert kernel.stats.cache_misses and not kernel.stats.cache_hits


def test_a_home_with_no_place_for_the_compiled_kernels_says_what_to_set(monkeypatch):
    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", Mock(side_effect=PermissionError))
    monkeypatch.delattr("cgen_kernels.cpu")
    for name in ("cgen_kernels.cpu", "cgen_kernels.cpu.attention"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(backend.UnavailableError, match="NUMBA_CACHE_DIR"):
        backend.for_device(torch.device("cpu"))


def test_a_second_process_finds_the_compiled_code_on_disk():
    program = """
import torch
from cgen_kernels import cpu
cpu.linear(torch.ones(1, 32), cpu.pack(torch.ones(64, 32)))
stats = cpu.matmul._linear.stats
assert stats.cache_hits and not stats.cache_misses
"""
    cpu.linear(torch.ones(1, 32), cpu.pack(torch.ones(64, 32)))
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.skipif(
    platform.machine() != "x86_64" or cpu.INSTRUCTIONS == "AVX2", reason="this run is on the generic path"
)
def test_the_generic_path_passes_when_compiled_for_avx2():
    flags = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-rs", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "this run is on the generic path" in result.stdout


@pytest.mark.parametrize("head_dim", [16, 80])
def test_a_cleared_tail_is_as_if_it_had_never_been_written(head_dim):
    qkv, device = torch.randn(BLOCK_SIZE, 6 * head_dim), torch.device("cpu")

    first = Attention(0, 2, 2, head_dim)
    layers = first, dataclasses.replace(first, start=cpu.cache_size(first))

    def page(count):
        cache = cpu.new_cache(1, 2 * cpu.cache_size(first), torch.bfloat16, device)
        places = torch.arange(count).int(), torch.tensor([0, count]).int(), torch.zeros(1, 1, 1).int()
        rows = Rows(*places, torch.ones(count, head_dim // 2), torch.zeros(count, head_dim // 2), count)
        for layer in layers:
            cpu.attend(qkv[:count], layer, rows, cache)
        return cache.numpy()[0]

    for count in (1, 6, 31, 32):
        whole = page(BLOCK_SIZE)
        for layer in layers:
            cpu.clear_tail(whole, layer, count)
        assert np.array_equal(whole, page(count))


def test_two_threads_launch_at_the_same_time():
    meeting = threading.Barrier(2, timeout=10)

    def product(num_threads, progress):
        meeting.wait()

    product.overloads = {}
    cpu.use_threads(numba.get_num_threads())
    if numba.threading_layer() == "workqueue":
        pytest.skip("numba has one pool of threads here")
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(team.launch, [product] * 2, [1] * 2)) == [None] * 2
