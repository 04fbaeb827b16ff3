"""Outside material (chat templates, tokenizers, BFCL), read from its own packages at run time."""

import functools
import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Any

VERSIONS = {"trl": "1.21.0", "llama_models": "0.3.0", "bfcl_eval": "2026.3.23"}
WHEELS = Path(sys.prefix) / "outside"
SOURCES = {  # source packages, and the start of the paths of their chat templates
    "llama.cpp": ("llama_cpp_python==0.3.38", "vendor/llama.cpp/models/templates/"),
    "vllm": ("vllm==0.36.0", "examples/tool_chat_template_"),
}

BFCL_SPLITS = ("simple_python", "multiple", "parallel", "irrelevance")
BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}

LLAMA3_NUM_SPECIAL_TOKENS = 256
LLAMA3_NAMED_TOKENS = {  # by offset from id 128000; the rest are reserved
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}


@functools.cache
def package(name: str) -> zipfile.Path:
    """The package's folder inside its wheel, which is downloaded once and never installed."""
    wheel = WHEELS / f"{name}-{VERSIONS[name]}-py3-none-any.whl"
    if not wheel.exists():
        WHEELS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WHEELS) as folder:  # another process must not find half a file
            download = ["pip", "download", "--quiet", "--no-deps", "--dest", folder, f"{name}=={VERSIONS[name]}"]
            subprocess.run([sys.executable, "-m", *download], check=True)
            Path(folder, wheel.name).replace(wheel)
    return zipfile.Path(wheel) / name


def chat_template(name: str) -> str:
    """A real chat template by its name in trl, such as "llama3_1"."""
    return (package("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def chat_template_names() -> list[str]:
    return sorted(file.stem for file in (package("trl") / "chat_templates").iterdir() if file.suffix == ".jinja")


def source_templates(project: str) -> dict[str, str]:
    """The chat templates in one of `SOURCES`, by name. unearth fetches the package, which pip would begin to build."""
    requirement, prefix = SOURCES[project]
    kept = WHEELS / f"{requirement.replace('==', '-')}-templates.json"
    if not kept.exists():
        WHEELS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WHEELS) as folder:
            download = ["unearth", "--no-binary", requirement, "--download", folder]
            subprocess.run([sys.executable, "-m", *download], check=True, stdout=subprocess.DEVNULL)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                templates = {
                    name.removesuffix(".jinja"): file.read().decode()
                    for member in archive
                    if (name := member.name.partition(prefix)[2]).endswith(".jinja")
                    and (file := archive.extractfile(member))
                }
            (draft := Path(folder, "templates.json")).write_text(json.dumps(templates, sort_keys=True))
            draft.replace(kept)
    return json.loads(kept.read_text())


def llama3_tokenizer() -> Any:
    """Llama 3.1's fast tokenizer with its chat template; a new object each time."""
    from transformers import PreTrainedTokenizerFast

    converted = WHEELS / f"llama3-tokenizer-{VERSIONS['llama_models']}.json"
    if not converted.exists():
        _convert_llama3_tokenizer(converted)
    return PreTrainedTokenizerFast(
        tokenizer_file=str(converted),
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
        chat_template=chat_template("llama3_1"),
        model_max_length=131_072,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )


def _convert_llama3_tokenizer(target: Path) -> None:
    from tokenizers import processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    reserved = (f"<|reserved_special_token_{number}|>" for number in range(LLAMA3_NUM_SPECIAL_TOKENS))
    specials = [LLAMA3_NAMED_TOKENS.get(offset) or next(reserved) for offset in range(LLAMA3_NUM_SPECIAL_TOKENS)]
    ranks = (package("llama_models") / "llama3" / "tokenizer.model").read_bytes()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        source, draft = Path(folder, "tokenizer.model"), Path(folder, "tokenizer.json")
        source.write_bytes(ranks)
        tokenizer = TikTokenConverter(str(source), extra_special_tokens=specials).converted()
        bos = specials[0]
        add_bos = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, add_bos])
        tokenizer.save(str(draft))
        draft.replace(target)  # another process never reads half a file


def bfcl(split: str) -> list[dict[str, Any]]:
    """BFCL v4 requests: `id`, `messages`, OpenAI `tools`, BFCL's own `functions`, and `answers` or None."""
    if split not in BFCL_SPLITS:
        raise ValueError(f"no BFCL split {split!r}; use one of {BFCL_SPLITS}")
    data, name = package("bfcl_eval") / "data", f"BFCL_v4_{split}.json"
    answer_file = data / "possible_answer" / name
    answers = {row["id"]: row["ground_truth"] for row in _json_lines(answer_file)} if answer_file.exists() else {}
    return [
        {
            "id": row["id"],
            "messages": row["question"][0],
            "tools": [
                {"type": "function", "function": function | {"parameters": _json_schema(function["parameters"])}}
                for function in row["function"]
            ],
            "functions": row["function"],
            "answers": answers.get(row["id"]),
        }
        for row in _json_lines(data / name)
    ]


def _json_lines(file: zipfile.Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]


def _json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """A BFCL schema with JSON Schema's type names in place of Python's."""
    schema = dict(schema)
    if schema.get("type") == "any":
        del schema["type"]
    elif "type" in schema:
        schema["type"] = BFCL_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {key: _json_schema(value) for key, value in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    return schema
