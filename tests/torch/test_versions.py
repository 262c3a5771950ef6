"""A PyTorch that is too old gets a clear error, and leaves calls on NumPy arrays alone."""

import sys
from types import ModuleType

import numpy as np
import pytest

import roicomp as rc

torch = pytest.importorskip("torch")


def use_numpy():
    x = np.array([-1.0, 2.0], "float32")
    assert rc.relu(x).tolist() == rc.jit(rc.relu)(x).tolist() == rc.relu([[-1, 2.0]])[0].tolist() == [0, 2]


def test_patch_names_the_version_that_it_needs(monkeypatch):
    if torch.__version__ >= "2.9":
        pytest.importorskip("roicomp.torch")
        monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    with pytest.raises(rc.Error, match=r"needs PyTorch 2\.9 or later, got 2\.[0-8]\."):
        import roicomp.torch

        roicomp.torch.patch()
    use_numpy()


def test_numpy_calls_need_nothing_from_the_torch_that_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", ModuleType("torch"))
    use_numpy()
