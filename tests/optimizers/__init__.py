"""Each public optimizer beside the oracle, torch.optim and the packages that it replaces."""
