import sys

import pytest


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Tiny models spend most of their time waking threads."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
