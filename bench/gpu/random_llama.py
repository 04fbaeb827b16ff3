"""A Llama with random FP8 weights and a made-up vocabulary, built on the device with no files."""

import random
import string
from typing import Any

import numpy as np
import tokenizers
import torch
from transformers import LlamaConfig, PreTrainedTokenizerFast

from cgen.model.fused.decoder import Decoder
from cgen.model.fused.rotation import Rotation
from cgen.model.paging import PagedCache, Paging
from cgen_grammars import Vocabulary
from cgen_kernels import cuda, reference
from cgen_kernels.types import Attention, Matrix, Norm, Sublayer

STOP = "<|im_end|>"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"8b": ((4096, 14336, 32, 32, 8), 128_256), "tiny": ((32, 32, 1, 2, 1), 300)}


def config(shape: str) -> Any:
    sizes, vocabulary = SHAPES[shape]
    rope = {"rope_type": "default", "rope_theta": 500_000.0}
    settings = dict(zip(_SIZES, sizes, strict=True))
    return LlamaConfig(**settings, vocab_size=vocabulary, rope_parameters=rope, max_position_embeddings=8192)


def decoder(config: Any, device: torch.device) -> Decoder:
    width, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    norm = Norm(torch.ones(width, device=device), config.rms_norm_eps)

    def matrix(num_channels: int, num_inputs: int, *, is_fp8: bool = True, gated: bool = False) -> Matrix:
        weight = torch.randn(num_channels, num_inputs, device=device) * num_inputs**-0.5
        return cuda.pack(*reference.quantize(weight), gated=gated) if is_fp8 else cuda.pack(weight.bfloat16())

    sublayers = []
    for _ in range(config.num_hidden_layers):
        qkv, output = matrix((num_heads + 2 * num_kv_heads) * head_dim, width), matrix(width, num_heads * head_dim)
        sublayers.append(Sublayer(norm, qkv, Attention(0, num_heads, num_kv_heads, head_dim), output))
        sublayers.append(Sublayer(norm, matrix(2 * inner, width, gated=True), None, matrix(width, inner)))
    embedding, head = (matrix(config.vocab_size, width, is_fp8=False) for _ in range(2))
    frequencies = config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, head_dim // 2, endpoint=False)
    rotation = Rotation(np.array([frequencies] * 2, np.float32), np.ones(len(frequencies), np.float32))
    return Decoder(embedding, sublayers, norm, head, rotation)


def cache(decoder: Decoder, num_blocks: int) -> PagedCache:
    return Paging.of(decoder.attentions, cuda).new_cache(cuda, num_blocks, torch.bfloat16, decoder.head.data.device)


def vocabulary(size: int) -> Vocabulary:
    return Vocabulary(tokenizer(size), size, [size - 1])


def tokenizer(size: int) -> Any:
    """Byte-level BPE whose tokens grow by random characters, mostly letters. The last token is `STOP`."""
    texts = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = string.ascii_lowercase * 4 + string.digits + '",:{}_'
    stems = [*letters, *"Ġ" * 50]  # Ġ is a space
    merges: dict[str, tuple[str, str]] = {}
    rng = random.Random(0)
    while len(texts) + len(merges) < size - 1:
        stem, letter = rng.choice(stems), rng.choice(letters)
        if stem + letter not in merges:
            merges[stem + letter] = (stem, letter)
            stems.append(stem + letter)
    ids = {text: token for token, text in enumerate([*texts, *merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, list(merges.values())))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=STOP)
