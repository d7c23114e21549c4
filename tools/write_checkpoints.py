"""Save a small checkpoint of each optimizer that has none in tests/data/checkpoints.

    python -m tools.write_checkpoints

Existing files are kept: they are the proof that later releases open earlier checkpoints.
"""

import torch

from tests.checkpoints.files import SAVED, record
from tests.table import MAIN


def main() -> None:
    SAVED.mkdir(parents=True, exist_ok=True)
    for config in MAIN:
        path = SAVED / f"{config.name}.pt"
        if not path.exists():
            torch.save(record(config), path)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
