import os

# Before Numba is imported: compiled code then raises on any access out of bounds.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import hypothesis
import pytest
import torch

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path
