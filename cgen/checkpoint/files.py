"""Find a checkpoint, and read its settings, tokenizer and tensors. Only safetensors are read, and no code is run."""

import contextlib
import copy
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from huggingface_hub import constants
from safetensors import safe_open
from torch import Tensor

from cgen import store
from cgen.checkpoint import hub
from cgen.checkpoint.tokenizer import Tokenizer
from cgen.errors import ModelError
from cgen_grammars import RequestError, stop_ids

T = TypeVar("T")
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNSTATED_CONTEXT = 8192  # for models whose positions have no limit, such as Mamba
DRAW_SETTINGS = ("temperature", "top_p", "top_k", "min_p")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # where multimodal models may keep their template


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in ("BF16", "F16", "F32")

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "F8_E4M3"


class Checkpoint:
    """Weights are fetched only when they are first asked for.

    transformers takes seconds to import, so a start asks for `config` and `load_tokenizer` only inside `remember`.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self._is_local = Path(model).expanduser().is_dir()
        if self._is_local and revision:
            raise ModelError(f"revision: {model} is a folder, and only a hub model has revisions")
        self.folder = Path(model).expanduser() if self._is_local else hub.find(model, revision)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{model}: no config.json; give a folder or hub model in transformers' format")
        self.full_name = str(self.folder.resolve()) if self._is_local else model
        self.stamp = store.stamp_of({path for pattern in hub.SMALL_FILES for path in self.folder.glob(pattern)})
        self._revision = revision
        self.max_context, self._vocabulary_size, self._eos_settings = self.remember("config", self._basics)
        self._generation = self.read_json("generation_config.json")

    def entry(self, kind: store.Kind, key: object, stamp: object = None, **options: Any) -> store.Entry:
        """The place on disk of something that is made from the small files, and from what `stamp` stands for."""
        return store.Entry(kind, self.full_name, (self._revision, key), (self.stamp, stamp), **options)

    def remember(self, key: object, build: Callable[[], T]) -> T:
        return self.entry("settings", key).remember(build)

    @functools.cached_property
    def outer_config(self) -> Any:
        from transformers import AutoConfig

        with self.reading("config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @functools.cached_property
    def config(self) -> Any:
        """The text side of `outer_config`."""
        with self.reading("config.json"):
            config = self.outer_config.get_text_config(decoder=True)
        for name in ("dtype", "tie_word_embeddings", "quantization_config", "compression_config"):
            if not getattr(config, name, None) and (value := getattr(self.outer_config, name, None)):
                setattr(config, name, value)
        return config

    @property
    def is_multimodal(self) -> bool:
        return self.config is not self.outer_config

    def _basics(self) -> tuple[int, int, list[Any]]:
        stated = (getattr(self.config, name, None) or 0 for name in CONTEXT_SETTINGS)
        max_context = next((int(length) for length in stated if length > 0), UNSTATED_CONTEXT)
        eos_settings = [getattr(config, "eos_token_id", None) for config in (self.config, self.outer_config)]
        return max_context, getattr(self.config, "vocab_size", 0), eos_settings

    def read_json(self, name: str) -> dict[str, Any]:
        """An empty dict if there is no such file."""
        with self.reading(name):
            return dict(json.loads(path.read_bytes())) if (path := self.folder / name).exists() else {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return self.remember("tokenizer", lambda: Tokenizer.of(self.load_tokenizer()))
        except RequestError as error:
            raise ModelError(f"{self.name}: {error}") from error

    def load_tokenizer(self) -> Any:
        """That of transformers."""
        from transformers import AutoTokenizer

        with self.reading("the tokenizer"):
            # Beside a tekken.json, transformers would prefer mistral-common's tokenizer, which has no template.
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=self.outer_config, trust_remote_code=False, mistral_format=False
            )
        for name in PROCESSOR_FILES:
            tokenizer.chat_template = tokenizer.chat_template or self.read_json(name).get("chat_template")
        # With its files missing, transformers can hand back an empty tokenizer.
        is_empty = len(tokenizer) <= len(tokenizer.all_special_ids) + 2
        # Gemma 3's has a token for images that its text models lack. A special token enters only by the template.
        spare = sum(
            index >= self.config.vocab_size and token.special and token.content not in str(tokenizer.chat_template)
            for index, token in tokenizer.added_tokens_decoder.items()
        )
        if is_empty or len(tokenizer) - spare > self.config.vocab_size:
            raise ModelError(
                f"{self.name}: the tokenizer has {len(tokenizer)} tokens and the model {self.config.vocab_size}; "
                "put the model's own tokenizer.json beside its weights"
            )
        return tokenizer

    def sampling_defaults(self) -> dict[str, Any]:
        """Without `do_sample`, any setting for a draw shows that the model's makers meant it to sample."""
        stated = {name: value for name, value in self._generation.items() if value is not None}
        settings = {name: stated[name] for name in (*DRAW_SETTINGS, "repetition_penalty") if name in stated}
        samples = stated.get("do_sample", any(name in stated for name in DRAW_SETTINGS))
        return {"temperature": 1.0} | settings if samples else settings | {"temperature": 0.0}

    def stop_ids(self, tokenizer: Any, markers: Iterable[str]) -> frozenset[int]:
        """Every token that any of the model's files says ends a turn, and those of the dialect's `markers` it has."""
        named = stop_ids(tokenizer, markers, self._generation.get("eos_token_id"), *self._eos_settings)
        if not (stops := frozenset(token for token in named if token < self._vocabulary_size)):
            raise ModelError(f"{self.name}: no stop token; set eos_token_id in generation_config.json")
        return stops

    def predicts_further(self, name: str) -> bool:
        """Whether a tensor belongs to the extra layers that guess tokens after the next, which cgen does not run."""
        config = self.config
        if layer := re.search(r"(?:^|\.)layers\.(\d+)\.", name):
            first, count = getattr(config, "num_hidden_layers", 0), getattr(config, "num_nextn_predict_layers", None)
            if first <= int(layer[1]) < first + (count or 0):
                return True
        return name.startswith("mtp.")

    def preview(self) -> Self | None:
        """A copy whose `tensors` come from the headers of the files on the hub, if those have yet to be fetched."""
        if not self._needs_download or constants.HF_HUB_OFFLINE:
            return None
        if not (headers := hub.headers(self.name, self.folder.name, self._weight_files)):
            return None
        twin = copy.copy(self)
        twin.tensors = {
            key: Stored(self.folder / name, tuple(tensor.shape), tensor.dtype)
            for name, header in headers.items()
            for key, tensor in header.tensors.items()
        }
        return twin

    @functools.cached_property
    def _weight_files(self) -> list[str]:
        with self.reading(INDEX_FILE):
            files = sorted(set(self.read_json(INDEX_FILE).get("weight_map", {}).values())) or [SINGLE_FILE]
            if outside := [name for name in files if Path(name).name != name]:
                raise ValueError(f"{outside[0]} lies outside the checkpoint")
        return files

    @property
    def _needs_download(self) -> bool:
        return not self._is_local and not all((self.folder / name).exists() for name in self._weight_files)

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        files = self._weight_files
        if self._needs_download:
            if constants.HF_HUB_OFFLINE:
                raise ModelError(f"{self.name}: {hub.OFFLINE}")
            hub.download(self.name, self.folder.name, files)
        tensors = {}
        for name in files:
            if not (self.folder / name).is_file():
                raise ModelError(f"{self.name}: {name} is missing; cgen reads weights from safetensors files only")
            with self.reading(name), safe_open(self.folder / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    view = file.get_slice(key)
                    tensors[key] = Stored(self.folder / name, tuple(view.get_shape()), view.get_dtype())
        return tensors

    def stored(self, name: str) -> Stored:
        if name not in self.tensors:
            raise ModelError(f"{self.name}: the tensor {name} is missing; the checkpoint is incomplete")
        return self.tensors[name]

    def check_shape(self, name: str, shape: Sequence[int], implied: Sequence[int]) -> None:
        if list(shape) != list(implied):
            raise ModelError(f"{self.name}: {name} has shape {list(shape)}, and config.json implies {list(implied)}")

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """One tensor. Each has its own mapping of the file, so that its pages go when it does."""
        stored = self.stored(name)
        if shape is not None:
            self.check_shape(name, stored.shape, shape)
        with self.reading(stored.file.name), safe_open(stored.file, "pt") as file:
            return file.get_tensor(name)

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # the readers have no common error type
            raise ModelError(f"{self.name}: cannot read {what}: {hub.summary(error)}") from error
