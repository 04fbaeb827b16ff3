"""Find a checkpoint, and read its settings, tokenizer and tensors. Only safetensors are read, and no code is run."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import safe_open
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoTokenizer

from cgen.errors import ModelError
from cgen_grammars import stop_ids

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "LICENSE*", "NOTICE*"]
CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNSTATED_CONTEXT = 8192  # for models whose positions have no limit, such as Mamba
NEEDED_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.*", INDEX_FILE]
SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OFFLINE = "not whole in the cache, and the hub is switched off; unset HF_HUB_OFFLINE for one run, or give a folder"


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "F8_E4M3"


class Progress(tqdm):
    """A bar that shows only on a terminal, and only for work that takes a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=None, leave=False, delay=0.5)
        super().__init__(*arguments, **options)


class Checkpoint:
    """Weights are fetched only when they are first asked for. `config` is the text side of `outer_config`."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self._is_local = Path(model).expanduser().is_dir()
        self.folder = Path(model).expanduser() if self._is_local else self._find_on_hub(revision)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{model}: no config.json; give a folder or hub model in transformers' format")
        with self.reading("config.json"):
            self.outer_config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.config = self.outer_config.get_text_config(decoder=True)
        self.is_multimodal = self.config is not self.outer_config
        for name in ("dtype", "tie_word_embeddings", "quantization_config", "compression_config"):
            if not getattr(self.config, name, None) and (value := getattr(self.outer_config, name, None)):
                setattr(self.config, name, value)
        self._generation = self.read_json("generation_config.json")

    @property
    def max_context(self) -> int:
        stated = (getattr(self.config, name, None) or 0 for name in CONTEXT_SETTINGS)
        return next((int(length) for length in stated if length > 0), UNSTATED_CONTEXT)

    def read_json(self, name: str) -> dict[str, Any]:
        """An empty dict if there is no such file."""
        with self.reading(name):
            return dict(json.loads(path.read_bytes())) if (path := self.folder / name).exists() else {}

    def load_tokenizer(self) -> Any:
        with self.reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, config=self.outer_config, trust_remote_code=False)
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
        settings = {
            name: self._generation[name] for name in SAMPLING_SETTINGS if self._generation.get(name) is not None
        }
        return {"temperature": 1.0} | settings if self._generation.get("do_sample") else settings | {"temperature": 0.0}

    def stop_ids(self, tokenizer: Any, markers: Iterable[str]) -> frozenset[int]:
        """Every token that any of the model's files says ends a turn, and those of the dialect's `markers` it has."""
        settings = [getattr(config, "eos_token_id", None) for config in (self.config, self.outer_config)]
        named = stop_ids(tokenizer, markers, self._generation.get("eos_token_id"), *settings)
        if not (stops := frozenset(token for token in named if token < self.config.vocab_size)):
            raise ModelError(f"{self.name}: no stop token; set eos_token_id in generation_config.json")
        return stops

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        with self.reading(INDEX_FILE):
            files = sorted(set(self.read_json(INDEX_FILE).get("weight_map", {}).values())) or [SINGLE_FILE]
            if outside := [name for name in files if Path(name).name != name]:
                raise ValueError(f"{outside[0]} lies outside the checkpoint")
        if not self._is_local and not all((self.folder / name).exists() for name in files):
            if constants.HF_HUB_OFFLINE:
                raise ModelError(f"{self.name}: {_OFFLINE}")
            self._download(files, revision=self.folder.name)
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

    def _find_on_hub(self, revision: str | None) -> Path:
        try:
            return self._download(SMALL_FILES, revision=revision)
        except ModelError:
            # A cache that another program filled may lack only files like the licence, and be offline or read-only.
            with contextlib.suppress(ModelError):
                folder = self._download(NEEDED_FILES, revision=revision, local_files_only=True)
                if (folder / "config.json").is_file():
                    return folder
            raise

    def _download(self, patterns: list[str], **options: Any) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Progress, **options
                )
            )
        except GatedRepoError as error:
            advice = (
                f"the model is gated; accept its terms at https://huggingface.co/{self.name} and run `hf auth login`"
            )
            raise ModelError(f"{self.name}: {advice}") from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            advice = "no such folder or hub model; check the name, or run `hf auth login` if it is private"
            raise ModelError(f"{self.name}: {advice}") from error
        except LocalEntryNotFoundError as error:
            advice = "no such folder, not in the cache, and the hub does not give it; check the name and the connection"
            raise ModelError(f"{self.name}: {_OFFLINE if constants.HF_HUB_OFFLINE else advice}") from error
        except OSError as error:
            advice = "check the name and the connection, and that HF_HOME is a writable folder with room"
            raise ModelError(f"{self.name}: the download failed ({_first_line(error)}); {advice}") from error

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # the readers have no common error type
            raise ModelError(f"{self.name}: cannot read {what}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
