"""Write a compressed-tensors FP8-Dynamic checkpoint, shard by shard."""

import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from compressed_tensors import __version__ as format_version
from compressed_tensors.quantization import QuantizationConfig
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from cgen.checkpoint.files import INDEX_FILE, SINGLE_FILE, Checkpoint
from cgen.checkpoint.fp8 import FLOATS, quantize_weight, stored_scheme
from cgen.checkpoint.hub import SMALL_FILES
from cgen.checkpoint.progress import Progress
from cgen.errors import ModelError
from cgen.model.hf.assemble import FINISH_ON_LOAD
from cgen.model.hf.skeleton import Role, expert_fields, roles, skeleton
from cgen.model.hf.tensor_map import Sources

log = logging.getLogger(__name__)

SHARD_SIZE = 2_000_000_000  # numbers in one file, which bounds the memory needed


def quantize(model: str | os.PathLike[str], folder: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Write `model` to `folder`, which must not exist yet. It appears whole or not at all."""
    target = Path(folder).expanduser().absolute()
    if os.path.lexists(target):
        raise ModelError(f"{folder} exists already; name a new folder")
    checkpoint = Checkpoint(os.fspath(model), revision)
    if stored_scheme(checkpoint):
        raise ModelError(f"{checkpoint.name} is quantized already; use it as it is")
    plan = _Plan(checkpoint)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            staged = Path(scratch) / target.name
            staged.mkdir()
            _write_settings(checkpoint, plan, staged)
            _write_weights(checkpoint, plan, staged)
            staged.rename(target)  # fails, rather than replaces, if a folder with files has appeared meanwhile
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot write {folder}: {error}") from error
    if plan.unfinished:
        log.warning(
            "%d tensors, such as %s, stay floats on disk, since transformers cannot load them as FP8; "
            "cgen quantizes them as it loads.",
            len(plan.unfinished),
            plan.unfinished[0],
        )
    return target


class _Plan:
    """How each stored tensor is written, so that both cgen and transformers load it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._model = checkpoint, skeleton(checkpoint)
        self._sources = Sources(checkpoint, self._model)
        self._layers: set[str] = set()  # stored names
        self._stacks: dict[str, str] = {}  # the keys of stored 3-D tensors, which become a layer for each expert
        self._ignored: list[str] = []  # modules
        self.unfinished: list[str] = []
        for name, role in roles(self._model).items():
            module = self._model.get_submodule(name)
            if role is Role.EXPERTS:
                for field in expert_fields(module):
                    self._add_experts(f"{name}.{field}")
            elif role is Role.LINEAR and isinstance(module, nn.Linear) and (layer := self._sources.layer(name)):
                self._layers.add(layer)
            elif role is not Role.TABLE:
                self._ignored.append(name)
                self.unfinished += [f"{name}.weight"] * (role is Role.LINEAR)

    def ignore_list(self) -> list[str]:
        """Under both the stored names and transformers' own, which differ by a prefix in multimodal models."""
        untied = (name for name in self._ignored if f"{name}.weight" not in self._model.all_tied_weights_keys)
        names = [*self._ignored, *filter(None, map(self._sources.layer, untied))]
        if self._checkpoint.is_multimodal:
            base = f"{self._sources.base}."
            names += [rf"re:(.*\.)?{re.escape(name.removeprefix(base))}$" for name in self._ignored]
        for name in self._sources.skipped:
            if not name.startswith(self._sources.text_prefix):
                names.append(rf"re:(.*\.)?{re.escape(name.removeprefix('model.').partition('.')[0])}(\.|$)")
            elif name.endswith(".weight") and len(self._checkpoint.stored(name).shape) == 2:
                names.append(name.removesuffix(".weight"))
        return list(dict.fromkeys(names))

    def convert(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name.endswith(".weight") and name.removesuffix(".weight") in self._layers:
            return _quantized(name, tensor)
        if not (key := self._stacks.get(name)):
            return {name: tensor}
        prefix, parts = name.removesuffix(".weight").rpartition(".")[0], self._sources.expert_parts(key)
        tensors: dict[str, Tensor] = {}
        for index, expert in enumerate(tensor.mT if self._sources.is_transposed(key) else tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors |= _quantized(f"{prefix}.{index}.{part}.weight", weight.contiguous())
        return tensors

    def _add_experts(self, key: str) -> None:
        if experts := self._sources.expert_layers(key):
            self._layers.update(*experts)
        elif key in self._sources.names and self._sources.expert_parts(key):
            self._stacks[self._sources.names[key]] = key
        else:
            self.unfinished.append(key)


def _write_settings(checkpoint: Checkpoint, plan: _Plan, folder: Path) -> None:
    for pattern in SMALL_FILES:
        for path in checkpoint.folder.glob(pattern):
            if path.is_file() and not path.name.endswith(".index.json"):
                (copy := folder / path.relative_to(checkpoint.folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    scheme = QuantizationConfig(
        config_groups={"FP8_DYNAMIC": ["Linear"]},
        ignore=plan.ignore_list(),
        format="float-quantized",
        quantization_status="compressed",
    )
    settings: dict[str, Any] = {"quantization_config": scheme.model_dump(mode="json") | {"version": format_version}}
    settings |= {FINISH_ON_LOAD: True} if plan.unfinished else {}
    (folder / "config.json").write_text(json.dumps(checkpoint.read_json("config.json") | settings, indent=2))


def _write_weights(checkpoint: Checkpoint, plan: _Plan, folder: Path) -> None:
    shards: list[list[str]] = [[]]
    size = 0
    for name, stored in checkpoint.tensors.items():
        if size and size + stored.size > SHARD_SIZE:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += stored.size
    places: dict[str, str] = {}
    num_bytes = 0
    with Progress(total=len(checkpoint.tensors), desc="Quantizing", unit="tensor") as progress:
        for number, names in enumerate(shards, start=1):
            file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors: dict[str, Tensor] = {}
            for name in names:
                tensors |= plan.convert(name, checkpoint.read(name))
                progress.update()
            save_file(tensors, folder / file, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # safetensors makes its files private
            places |= dict.fromkeys(tensors, file)
            num_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        (folder / INDEX_FILE).write_text(
            json.dumps({"metadata": {"total_size": num_bytes}, "weight_map": places}, indent=2)
        )


def _quantized(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if tensor.dtype not in FLOATS:
        raise ModelError(f"{name} is {tensor.dtype}; only bf16, fp16 and fp32 weights can be quantized")
    return dict(zip((name, f"{name}_scale"), quantize_weight(tensor), strict=True))
