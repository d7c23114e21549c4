"""Lets the CPU play a device that has streams."""

from unittest import mock

import pytest
import torch

from compiled_optim import devices


class Streams:
    """Stands in for torch.accelerator, and notes all waiting."""

    def __init__(self):
        self.log = []
        self.current = self.named("default")

    def named(self, name):
        event = mock.Mock(synchronize=lambda: self.log.append(f"host waits for {name}"))
        stream = mock.Mock(record_event=lambda: event, label=name)
        stream.wait_stream = lambda other: self.log.append(f"{name} waits for {other.label}")
        return stream


@pytest.fixture
def streams(monkeypatch):
    streams = Streams()
    monkeypatch.setattr(devices.CPU, "has_streams", True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: streams.current)
    return streams
