"""DDP, FSDP and DTensors, on gloo processes that talk over loopback."""
