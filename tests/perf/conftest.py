import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """The suites often collect garbage, which is slow if it goes over all that pytest holds."""
    gc.freeze()
    yield
    gc.unfreeze()
