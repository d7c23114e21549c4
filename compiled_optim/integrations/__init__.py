"""Ways to get these optimizers into existing code: `enable`, `convert`, `create` and Trainer."""
