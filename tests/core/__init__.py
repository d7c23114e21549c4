"""What all optimizers share: groups, hooks, clipping, averages, wrappers and steps in backward."""
