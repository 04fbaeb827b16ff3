"""Write a compressed-tensors FP8-Dynamic checkpoint, shard by shard."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from compressed_tensors import __version__ as format_version
from compressed_tensors.quantization import QuantizationConfig
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from cgen.errors import ModelError
from cgen.model.checkpoint import INDEX_FILE, SINGLE_FILE, SMALL_FILES, Checkpoint, Progress
from cgen.model.fused import check_shape
from cgen.model.scheme import FLOATS, HEAD, quantize_weight, stored_scheme

SHARD_SIZE = 2_000_000_000  # numbers in one file, which bounds the memory needed


def quantize(model: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write `model` to `folder`, which must not exist yet. It appears whole or not at all."""
    target = Path(folder).expanduser().absolute()
    if os.path.lexists(target):
        raise ModelError(f"{folder} exists already; name a new folder")
    checkpoint = Checkpoint(os.fspath(model))
    check_shape(checkpoint)
    if stored_scheme(checkpoint):
        raise ModelError(f"{checkpoint.name} is quantized already; use it as it is")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            staged = Path(scratch) / target.name
            staged.mkdir()
            _write_settings(checkpoint, staged)
            _write_weights(checkpoint, staged)
            staged.rename(target)  # fails, rather than replaces, if a folder with files has appeared meanwhile
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot write {folder}: {error}") from error
    return target


def _write_settings(checkpoint: Checkpoint, folder: Path) -> None:
    for pattern in SMALL_FILES:
        for path in checkpoint.folder.glob(pattern):
            if path.is_file() and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
    scheme = QuantizationConfig(
        config_groups={"FP8_DYNAMIC": ["Linear"]},
        ignore=[HEAD],
        format="float-quantized",
        quantization_status="compressed",
    )
    settings = {"quantization_config": scheme.model_dump(mode="json") | {"version": format_version}}
    (folder / "config.json").write_text(json.dumps(checkpoint.read_json("config.json") | settings, indent=2))


def _write_weights(checkpoint: Checkpoint, folder: Path) -> None:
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
                tensors |= _convert(name, checkpoint.read(name))
                progress.update()
            save_file(tensors, folder / file, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # safetensors makes its files private
            places |= dict.fromkeys(tensors, file)
            num_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        (folder / INDEX_FILE).write_text(
            json.dumps({"metadata": {"total_size": num_bytes}, "weight_map": places}, indent=2)
        )


def _convert(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    if tensor.dtype not in FLOATS:
        raise ModelError(f"{name} is {tensor.dtype}; only bf16, fp16 and fp32 weights can be quantized")
    return dict(zip((name, f"{name}_scale"), quantize_weight(tensor), strict=True))
