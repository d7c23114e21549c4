"""The hardware and versions that a measurement was made with."""

import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch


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
