"""A hub model's files in the local cache."""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants

from cgen.checkpoint.progress import Progress
from cgen.errors import ModelError

log = logging.getLogger(__name__)

PATIENCE = 5  # seconds that a cached model waits for news of a later commit
TEMPLATES = ["*.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
SMALL_FILES = ["*.json", "*.txt", "*.model", "LICENSE*", "NOTICE*", *TEMPLATES]
# A cache that another program filled may lack files like the licence, and be offline or read-only.
NEEDED_FILES = ["config.json", "generation_config.json", "hf_quant_config.json", "tokenizer*.json", *TEMPLATES]
NEEDED_FILES += ["model.safetensors.index.json"]
_NESTED = ["*/*.json", "*/*.txt", "*/*.model"]  # to the hub, `*` matches a slash too
OFFLINE = "not whole in the cache, and the hub is switched off; unset HF_HUB_OFFLINE for one run, or give a folder"


def find(model: str, revision: str | None) -> Path:
    """The folder with a model's small files: up to date if the hub answers in time, and else as it is cached."""
    cached = None
    with contextlib.suppress(ModelError):
        cached = download(model, revision, NEEDED_FILES, local_files_only=True)
    if not (cached and (cached / "config.json").is_file()):
        with _explaining(model, revision):  # a download would wait for this answer without end
            huggingface_hub.HfApi().repo_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return download(model, revision, SMALL_FILES)

    def refresh() -> None:
        try:
            answers.put(download(model, revision, SMALL_FILES))
        except ModelError:
            answers.put(cached)

    answers: queue.SimpleQueue[Path] = queue.SimpleQueue()
    threading.Thread(target=refresh, daemon=True).start()  # an executor's thread would hold up the program's exit
    try:
        return answers.get(timeout=PATIENCE)
    except queue.Empty:
        log.warning("The hub has not answered in %s s; using the cached %s.", PATIENCE, model)
        return cached


def download(model: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    options |= {"allow_patterns": patterns, "ignore_patterns": _NESTED, "tqdm_class": Progress}
    with _explaining(model, revision):
        return Path(huggingface_hub.snapshot_download(model, revision=revision, **options))


def headers(model: str, revision: str, files: list[str]) -> dict[str, Any] | None:
    """The header of each safetensors file, without its tensors. None on any fault: the download will explain it."""

    def read(name: str) -> Any:
        return huggingface_hub.HfApi().parse_safetensors_file_metadata(
            model, name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )

    with contextlib.suppress(Exception), ThreadPoolExecutor(8) as threads:
        return dict(zip(files, threads.map(read, files), strict=True))
    return None


def summary(error: Exception) -> str:
    """The first paragraph of another library's error."""
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__


@contextlib.contextmanager
def _explaining(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors  # this brings in an HTTP client, which a folder does not need

    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and Xet have no common error type
        match error:
            case errors.GatedRepoError():
                advice = (
                    f"the model is gated; accept its terms at https://huggingface.co/{model} and run `hf auth login`"
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                advice = "no such folder or hub model; check the name, or run `hf auth login` if it is private"
            case errors.RevisionNotFoundError():
                advice = f"no revision {revision!r}; give a branch, a tag or a commit of this model"
            case _ if constants.HF_HUB_OFFLINE:
                advice = OFFLINE
            case _:
                advice = (
                    f"no such folder, and the download failed ({summary(error)}); check the name and the connection, "
                    "and that HF_HOME is a writable folder with room, then try again"
                )
        raise ModelError(f"{model}: {advice}") from error
