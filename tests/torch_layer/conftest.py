import pytest

from nanproof._core import routes


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def formulas():
    """For tests of how arguments are mapped. Each new layout would compile a kernel."""
    with routes.suspended():
        yield
