"""What a figure must be quoted with."""

import platform
import re
from pathlib import Path
from typing import Any


def setting(model: str, threads: int, device: str = "auto") -> dict[str, Any]:
    import torch

    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    if device != "cpu" and torch.cuda.is_available():
        processor += f" with {torch.cuda.get_device_name(None if device == 'auto' else device)}"
    return {"model": model, "processor": processor, "threads": threads}


def caption(setting: dict[str, Any]) -> str:
    where = setting.get("upstream") or f"{setting['processor']}, threads: {setting['threads']}"
    return f"{Path(setting['model']).name} on {where}"
