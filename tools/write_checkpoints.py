"""Save a small checkpoint of each optimizer that has none in tests/data/checkpoints.

    python -m tools.write_checkpoints

Existing files are kept: they are the proof that later releases open earlier checkpoints.
"""

import torch

from tests.checkpoints.files import EXTRAS_SHAPES, SAVED, SAVED_EXTRAS, record
from tests.table import BY_NAME, MAIN


def main() -> None:
    SAVED.mkdir(parents=True, exist_ok=True)
    for config in MAIN:
        path = SAVED / f"{config.name}.pt"
        if not path.exists():
            torch.save(record(config), path)
            print(f"wrote {path}")
    for name, extras in SAVED_EXTRAS.items():
        path = SAVED / f"adamw-{name}.pt"
        if not path.exists():
            torch.save(record(BY_NAME["adamw"], EXTRAS_SHAPES, **extras), path)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
