"""A model of one of the `FAMILIES` as a stack of fused sublayers."""

import itertools
from dataclasses import dataclass, replace

from cgen.checkpoint.fp8 import HEAD
from cgen.checkpoint.progress import Progress
from cgen.checkpoint.weights import Weights
from cgen.model.fused.families import GELU, Layout, Linears, activation, head_dim
from cgen.model.fused.rotation import Rotation, read_rotation
from cgen.model.hf.recurrence import NORM_EPS, STATE_LAYERS, read_recurrence, setting
from cgen_kernels.types import Attention, Matrix, Norm, Recurrence, Sublayer

# What a checkpoint puts before the names in its text model, and before that of the head.
PREFIXES = {"model.": "", "model.language_model.": "", "language_model.model.": "language_model."}
EMBEDDING = "embed_tokens"


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    sublayers: list[Sublayer]
    norm: Norm
    head: Matrix
    rotation: Rotation
    embedding_factor: float = 1.0
    logit_cap: float | None = None

    @property
    def attentions(self) -> list[Attention]:
        """`Paging` gives them their places in the cache."""
        return [each.attention for each in self.sublayers if each.attention]

    @property
    def recurrences(self) -> list[Recurrence]:
        return [each.recurrence for each in self.sublayers if each.recurrence]


def stored_misfit(weights: Weights) -> str | None:
    """What keeps the tensors of a model whose config fits from these sublayers, if anything."""
    if not (prefix := _find_prefix(weights)):
        return "its tensors do not have the usual names"
    layout = Layout(weights.checkpoint.config)
    for layer, kind in enumerate(layout.kinds):
        for linears, most in ((layout.mixers[kind], 2), (layout.mlp, 1)):
            if len(_stacks(weights, f"{prefix}layers.{layer}.", linears)) > (most if kind in STATE_LAYERS else 1):
                return f"{', '.join(linears.expand)} are not quantized alike"
    return None


def read_decoder(weights: Weights) -> Decoder:
    return _Reader(weights).run()


def _find_prefix(weights: Weights) -> str:
    return next((prefix for prefix in PREFIXES if f"{prefix}{EMBEDDING}.weight" in weights.checkpoint.tensors), "")


def _stacks(weights: Weights, prefix: str, linears: Linears) -> list[dict[str, int]]:
    """The runs of `expand` that can each be one matrix. Checkpoints often leave the time steps unquantized."""
    layers = ((prefix + name, count) for name, count in linears.expand.items())
    return [dict(run) for _, run in itertools.groupby(layers, lambda layer: weights.rounding(layer[0]))]


class _Reader:
    """A multiplier of the residuals needs no work in a pass: only norms read their sum, which is kept divided by it."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.config, self.prefix = weights, weights.checkpoint.config, _find_prefix(weights)
        self.layout = Layout(self.config)
        self.family, self.width = self.layout.family, self.config.hidden_size
        self.rotation, self.angles = read_rotation(self.config, self.layout.kinds)
        self.multiplier, self.eps = (
            setting(self.config, "residual_multiplier", default=1),
            setting(self.config, *NORM_EPS),
        )

    def run(self) -> Decoder:
        weights, config, checkpoint = self.weights, self.config, self.weights.checkpoint
        embedding, head_name = (
            weights.table(self.prefix + EMBEDDING, config.vocab_size, self.width),
            PREFIXES[self.prefix] + HEAD,
        )
        # Some tied checkpoints store the head too. Like transformers, trust the stored one.
        is_tied = config.tie_word_embeddings and f"{head_name}.weight" not in checkpoint.tensors
        head = embedding if is_tied else weights.linear({head_name: config.vocab_size}, self.width)
        layers = Progress(range(config.num_hidden_layers), desc="Loading the weights", unit="layer")
        sublayers = [sublayer for layer in layers for sublayer in self._layer(layer)]
        norm, divisor = (
            self._stream_norm(self.prefix + self.family.last_norm),
            setting(config, "logits_scaling", default=1),
        )
        if head.input_scale:
            head = replace(head, input_scale=head.input_scale / divisor)
        others = (name for name in checkpoint.tensors if checkpoint.is_multimodal and not name.startswith(self.prefix))
        weights.check_all_read(
            unused=("rotary_emb.inv_freq", *others, *filter(checkpoint.predicts_further, checkpoint.tensors))
        )
        factor = self.width**0.5 if self.family.scales_embedding else setting(config, "embedding_multiplier", default=1)
        return Decoder(
            embedding,
            sublayers,
            replace(norm, weight=norm.weight / divisor),
            head,
            self.rotation,
            factor / self.multiplier,
            config.final_logit_softcapping if self.family.has_caps else None,
        )

    def _layer(self, layer: int) -> list[Sublayer]:
        prefix, kinds = f"{self.prefix}layers.{layer}.", self.layout.kinds
        index = sum(kind in STATE_LAYERS for kind in kinds[:layer])
        mixer = self._recurrence(prefix, index) if kinds[layer] in STATE_LAYERS else self._attention(prefix, layer)
        parts = (self.layout.mixers[kinds[layer]], self.layout.mlp), (mixer, None), self.family.norms
        return [self._sublayer(prefix, *each) for each in zip(*parts, self.family.output_norms, strict=True)]

    def _sublayer(
        self, prefix: str, linears: Linears, mixer: Attention | Recurrence | None, norm: str, output_norm: str | None
    ) -> Sublayer:
        weights = self.weights
        expand, *more = (
            weights.linear(stack, self.width, gated=not mixer) for stack in _stacks(weights, prefix, linears)
        )
        return Sublayer(
            self._stream_norm(prefix + norm),
            replace(expand, has_gelu=expand.gated and activation(self.config) == GELU),
            mixer,
            weights.linear({prefix + linears.project: self.width}, linears.num_inner),
            self._norm(prefix + output_norm, self.width) if output_norm else None,
            *more,
        )

    def _attention(self, prefix: str, layer: int) -> Attention:
        config, size, scalar = self.config, head_dim(self.config), setting(self.config, "query_pre_attn_scalar")
        query_norm, key_norm = [self._norm(f"{prefix}self_attn.{name}", size) for name in self.family.head_norms] or (
            None,
            None,
        )
        return Attention(
            0,
            config.num_attention_heads,
            config.num_key_value_heads,
            size,
            config.sliding_window if self.layout.kinds[layer] == "sliding_attention" else None,
            query_norm,
            key_norm,
            self.angles[layer],
            scalar**-0.5 if scalar else setting(config, "attention_multiplier"),
            config.attn_logit_softcapping if self.family.has_caps else None,
            is_gated=self.family.gates_attention,
        )

    def _recurrence(self, prefix: str, index: int) -> Recurrence:
        assert self.family.recurrent
        module, rule = self.family.recurrent
        return read_recurrence(
            self.config, rule, index, lambda name, shape: self.weights.floats(f"{prefix}{module}.{name}", shape)
        )

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight", (width,)).float() + self.family.norm_offset, self.eps)

    def _stream_norm(self, name: str) -> Norm:
        return replace(self._norm(name, self.width), eps=self.eps / self.multiplier**2)
