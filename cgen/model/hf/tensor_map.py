"""Which stored tensors make each tensor of a skeleton, by transformers' own renamings and conversions."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cgen.checkpoint import Checkpoint
from cgen.errors import ModelError
from cgen.model.hf import internals
from cgen.model.hf.skeleton import LLAMA4_EXPERTS

_LEFTOVERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.masked_bias$")  # buffers that old versions saved
_SCALE = re.compile(r"scale[^.]*$")
_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")
_USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Sources:
    """A key names a tensor of the model, and a name one of the checkpoint. Refuses missing and extra tensors."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model, self._state = checkpoint, model, model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self.base = next((name for name, child in model.named_children() if isinstance(child, PreTrainedModel)), "")
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        if checkpoint.is_multimodal:
            transforms += get_checkpoint_conversion_mapping(checkpoint.outer_config.model_type) or []
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.names: dict[str, str] = {}  # of the keys that are stored as they are
        self.skipped: list[str] = []  # other modalities, layers that predict further tokens, leftovers
        self._by_expert: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        self._by_pattern: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._first_keys: dict[str, str] = {}  # a converter that makes several keys is filed under its first
        self._harmless = [*_LEFTOVERS, *internals.unused_tensors(model)]
        self.text_prefix = self._find_text_prefix()
        for name in sorted(checkpoint.tensors, key=dot_natural_key):
            self._place(name)
        for target, source in model.all_tied_weights_keys.items():
            # Some tied checkpoints store both. Like transformers, trust what is stored.
            if name_of_either := self.names.get(source) or self.names.get(target):
                self.names = dict.fromkeys((target, source), name_of_either) | self.names
        for key in self._state:
            self._check(key)

    def layer(self, module: str) -> str | None:
        """The stored name of a module whose weight needs no conversion."""
        name = self.names.get(f"{module}.weight", "")
        return name.removesuffix(".weight") if name.endswith(".weight") else None

    def expert_layers(self, key: str) -> list[list[str]] | None:
        """For each expert, the stored layers that stack into its slice of `key`; None if stored in another way."""
        if not (layers := self._by_expert.get(key)):
            return None
        prefix, count = next(iter(layers.values())).rsplit(".", 2)[0], len(self._state[key])
        return [[f"{prefix}.{expert}.{part}" for part in self.expert_parts(key)] for expert in range(count)]

    def expert_parts(self, key: str) -> tuple[str, ...]:
        """What the layers of one expert are called where transformers can load `key` from them."""
        module, _, field = key.rpartition(".")
        if type(self._modules[module]).__name__ == LLAMA4_EXPERTS:
            return _USUAL_PARTS[field]
        for converter in self._converters:
            steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
            if steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
                parts = tuple(re.findall(r"\w+", pattern)[-2] for pattern in converter.source_patterns)
                if converter.rename_source_key(f"{module}.0.{parts[0]}.weight")[0] == key:
                    return parts
        return ()

    def tensor(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        if key in self.names:
            return read(self.names[key])
        first = self._first_keys[key]
        converter = copy.deepcopy(self._converter(self._by_pattern[first][0][0]))
        for pattern, name in self._by_pattern[first]:
            converter.add_tensor(first, name, pattern, read(name))
        with self._checkpoint.reading(name):
            made = converter.convert(first, model=self._model, config=self._model.config)[key]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        self._checkpoint.check_shape(key, tensor.shape, self._state[key].shape)
        return tensor

    def _find_text_prefix(self) -> str:
        """What a multimodal checkpoint puts before the names of its text model: found by the token embedding."""
        if not self._checkpoint.is_multimodal:
            return ""
        table = self._model.get_input_embeddings()
        ending = next(name for name, module in self._modules[self.base].named_modules() if module is table) + ".weight"
        names = [name for name in self._checkpoint.tensors if name.endswith(f".{ending}")]
        if len(names) > 1:
            names = [name for name in names if self._checkpoint.tensors[name].shape == table.weight.shape]
        if len(names) != 1:
            raise self._error(f"{len(names)} tensors end in {ending}; cannot tell which side is the text model")
        return names[0].removesuffix(ending)

    def _text_name(self, name: str) -> str | None:
        """As a checkpoint of the text model alone would have it; None for a tensor of another modality."""
        if not self.text_prefix:
            return name
        if name.startswith(self.text_prefix):
            return f"{self.base}.{name.removeprefix(self.text_prefix)}"
        beside = name.removeprefix(self.text_prefix.removesuffix(f"{self.base}."))
        top = beside.partition(".")[0]
        return beside if top != self.base and top in self._model._modules else None

    def _place(self, name: str) -> None:
        if (text_name := self._text_name(name)) is None or self._checkpoint.predicts_further(name):
            self.skipped.append(name)
            return
        key, pattern = rename_source_key(text_name, self._renamings, self._converters, self.base, self._state)
        if key not in self._state and text_name in self._state:
            key, pattern = text_name, None
        if key.removesuffix(".weight") in self._state:  # compressed-tensors' name for a stack of experts
            key = key.removesuffix(".weight")
        if key in self._state and pattern is None and key not in self.names:
            self.names[key] = name
        elif self._place_expert(name, key):
            return
        elif key in self._state and pattern is not None:
            self._by_pattern[key].append((pattern, name))
            first, *_ = targets = self._converter(pattern).target_patterns
            self._first_keys |= {key.replace(first, target): key for target in targets}
        elif any(re.search(each, key) for each in self._harmless):
            self.skipped.append(name)
        elif not _SCALE.search(name):  # whoever reads the weights accounts for their scales
            raise self._error(f"the tensor {name} has no place in the model that config.json describes")

    def _place_expert(self, name: str, key: str) -> bool:
        if not (match := _ONE_EXPERT.fullmatch(name)):
            return False
        expert, part = int(match[2]), match[3]
        if unconverted := _ONE_EXPERT.fullmatch(key):
            key = f"{unconverted[1]}.{'down_proj' if part == 'down_proj' else 'gate_up_proj'}"
        if key not in self._state or part not in self.expert_parts(key) or expert >= len(self._state[key]):
            return False
        self._by_expert[key][expert, part] = name.removesuffix(".weight")
        return True

    def _check(self, key: str) -> None:
        stored = self._checkpoint.stored
        if key in self.names:
            self._checkpoint.check_shape(self.names[key], stored(self.names[key]).shape, self._state[key].shape)
        elif experts := self.expert_layers(key):
            num_channels, num_inputs = self.expert_shape(key)
            for name in (f"{layer}.weight" for layers in experts for layer in layers):
                self._checkpoint.check_shape(name, stored(name).shape, (num_channels // len(experts[0]), num_inputs))
        elif key not in self._first_keys:
            raise self._error(f"the tensor {key} is missing; the checkpoint is incomplete")

    def expert_shape(self, key: str) -> tuple[int, int]:
        """The channels and inputs of one expert's slice of `key`."""
        _, rows, columns = self._state[key].shape
        return (columns, rows) if self.is_transposed(key) else (rows, columns)

    def is_transposed(self, key: str) -> bool:
        return bool(getattr(self._modules[key.rpartition(".")[0]], "is_transposed", True))

    def _converter(self, pattern: str) -> Any:
        return next(converter for converter in self._converters if pattern in converter.source_patterns)

    def _error(self, message: str) -> ModelError:
        return ModelError(f"{self._checkpoint.name}: {message}")
