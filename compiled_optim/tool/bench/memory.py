"""Peak and free memory. On a CPU these are the operating system's, so mapped buffers count too."""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

import torch

from .errors import BenchError


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def _proc_bytes(path: str, field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.M)[0])


def can_track_peak(device: torch.device) -> bool:
    return device.type == "cuda" or os.access("/proc/self/clear_refs", os.W_OK)


def bytes_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return _proc_bytes("/proc/self/status", "VmRSS")


def peak_bytes(device: torch.device) -> int:
    """The most memory in use since `reset_peak`, or since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _proc_bytes("/proc/self/status", "VmHWM")


def reset_peak(device: torch.device) -> int:
    """Forget the peak so far, and return the bytes now in use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        # Freed memory that glibc keeps would be reused without showing up as growth.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    return bytes_in_use(device)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _proc_bytes("/proc/meminfo", "MemAvailable")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        return min(available, int(limit) - bytes_in_use(device))
    return available


def require_memory(needed: int, device: torch.device, what: str) -> None:
    available = available_bytes(device)
    if needed > available:
        raise BenchError(
            f"{what} needs about {format_bytes(needed)} of memory, "
            f"and {device} has {format_bytes(available)} free"
        )
