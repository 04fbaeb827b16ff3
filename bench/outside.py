"""Outside material (chat templates, tokenizers, BFCL), read from its own packages at run time."""

import functools
import subprocess
import sys
import zipfile
from pathlib import Path

VERSIONS = {"trl": "1.21.0", "llama_models": "0.3.0", "bfcl_eval": "2026.3.23"}
WHEELS = Path(sys.prefix) / "outside"


@functools.cache
def package(name: str) -> zipfile.Path:
    """The package's folder inside its wheel, which is downloaded once and never installed."""
    wheel = WHEELS / f"{name}-{VERSIONS[name]}-py3-none-any.whl"
    if not wheel.exists():
        download = ["pip", "download", "--quiet", "--no-deps", "--dest", str(WHEELS), f"{name}=={VERSIONS[name]}"]
        subprocess.run([sys.executable, "-m", *download], check=True)
    return zipfile.Path(wheel) / name
