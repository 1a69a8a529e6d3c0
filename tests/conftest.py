import logging
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

# Without this JAX holds no double-precision arrays to compare.
jax.config.update("jax_enable_x64", True)

TUTORIALS = Path(__file__).parent.parent / "tutorials"


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    """Run a tutorial in an empty folder, count its figures, and return its variables."""
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)

    def run(name, figures):
        variables = runpy.run_path(str(TUTORIALS / f"{name}.py"))
        assert len(list(tmp_path.glob("figures/*.png"))) == figures
        return SimpleNamespace(**variables)

    yield run
    plt.close("all")


@pytest.fixture(autouse=True)
def _strict_about_fallbacks(request):
    """Fail a test in which a fast path gives way, unless `pytest.mark.falls_back` expects that."""
    fallbacks = []
    handler = logging.Handler()
    handler.emit = lambda record: fallbacks.append(record.getMessage())
    logger = logging.getLogger("pennylane_qntk")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield
    logger.removeHandler(handler)
    expected = [pattern for mark in request.node.iter_markers("falls_back") for pattern in mark.args]
    unexpected = {text for text in fallbacks if not any(re.search(pattern, text) for pattern in expected)}
    if unexpected:
        pytest.fail("Unexpected fallback: " + "; ".join(sorted(unexpected)), pytrace=False)
