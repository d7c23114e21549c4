"""The device to measure on, and what a reader needs to know about it."""

import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

from .errors import BenchError


def find_device(name: str) -> torch.device:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if match is None:
        raise BenchError(f"unknown device {name!r}; choose from cpu, cuda, cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    index = int(match[1] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise BenchError(f"there is no device {name!r}: torch sees {count} CUDA devices")
    return torch.device("cuda", index)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        facts = {"device": torch.cuda.get_device_name(device), "cuda": str(torch.version.cuda)}
        facts |= installed_versions(["triton"])
    else:
        facts = {
            "device": _processor(),
            "threads": str(torch.get_num_threads()),
            "vectors": torch.backends.cpu.get_cpu_capability(),
        }
    return facts | {"torch": str(torch.__version__), "python": platform.python_version()}


def machine_line(facts: dict[str, str]) -> str:
    return ", ".join(value if key == "device" else f"{key} {value}" for key, value in facts.items())
