"""Large results are recycled, but never while anything can still see them."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest

import roicomp as rc
from roicomp.runtime import memory

torch = pytest.importorskip("torch")
rct = pytest.importorskip("roicomp.torch")
allocator = rct.allocator

SIZE = allocator.POOLED_BYTES // 4


@pytest.fixture
def ones():
    rc.release_memory()
    return torch.ones(SIZE)


def from_storage(storage):
    return torch.empty(0).set_(storage)


def saved_for_backward(y):
    weight = torch.ones(SIZE, requires_grad=True)
    loss = (weight * y).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def in_another_process(y):
    """A second mapping of the memory, which holds no reference to the storage."""
    descriptor, size = y.untyped_storage()._share_fd_cpu_()
    return from_storage(torch.UntypedStorage._new_shared_fd_cpu(descriptor, size))


def keeping(hold, read=torch.as_tensor):
    return lambda y: partial(read, hold(y))


HOLDERS = {
    "view": keeping(lambda y: y[1:]),
    "detached": keeping(lambda y: y.data),
    "numpy": keeping(lambda y: y.numpy()),
    "dlpack": keeping(torch.to_dlpack, torch.from_dlpack),
    "storage": keeping(lambda y: y.untyped_storage(), from_storage),
    "weak reference": keeping(
        lambda y: weakref.ref(y.untyped_storage()),
        lambda ref: from_storage(ref()) if ref() else torch.ones(1),
    ),
    "shared memory": keeping(in_another_process),
    "copy on write": keeping(lambda y: y._lazy_clone()),
    "saved tensor": saved_for_backward,
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_is_not_overwritten_while_it_can_be_seen(ones, holder):
    if holder == "shared memory" and torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        pytest.skip("needs Linux")
    read = HOLDERS[holder](rc.relu(ones))
    gc.collect()
    for _ in range(2):
        assert rc.relu(2 * ones).eq(2).all()
    assert read().eq(1).all()


def test_a_dead_result_is_recycled_until_memory_is_released(ones):
    first = rc.relu(ones)
    (entry,) = allocator._pool
    del first
    second = rc.relu(ones)
    assert second.untyped_storage() is entry.storage and entry.storage.nbytes() == second.nbytes
    rc.release_memory()
    assert not allocator._pool and second.eq(1).all()


CHANGES = {
    "numpy": lambda y: y.numpy(),
    "grown": lambda y: y.resize_(2 * SIZE),
    "freed": lambda y: y.untyped_storage().resize_(0),
    "copy on write, then resized": lambda y: (
        y._lazy_clone(),
        y.untyped_storage().resize_(0).resize_(4 * SIZE),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_done_to_one_result_does_not_reach_the_next(ones, change):
    CHANGES[change](rc.relu(ones))
    y = rc.relu(ones)
    assert y.untyped_storage().nbytes() == y.nbytes and y.resize_(2 * SIZE)[:SIZE].eq(1).all()


def test_the_pool_is_bounded(ones, monkeypatch):
    for limit in (memory.MOST_IDLE_BYTES, 5 * allocator.POOLED_BYTES):
        monkeypatch.setattr(memory, "MOST_IDLE_BYTES", limit)
        for extra in range(memory.MOST_IDLE_BLOCKS + 2):
            rc.relu(torch.ones(SIZE + extra))
        assert 0 < sum(entry.size for entry in allocator._pool) <= limit
        assert len(allocator._pool) <= memory.MOST_IDLE_BLOCKS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("patched", [False, True])
def test_autograd_adds_to_a_gradient_in_place(dtype, patched):
    x = torch.ones(1, 2, 512, 512, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
    loss = rc.relu(x).sum() + rc.relu(x).sum()
    with rct.patch() if patched else nullcontext(), torch.profiler.profile() as profile:
        (gradient,) = torch.autograd.grad(loss, x)
    assert gradient.eq(2).all() and "aten::add" not in {event.name for event in profile.events()}
    assert gradient.stride() == x.stride() and gradient.untyped_storage().nbytes() == x.nbytes
    assert gradient.untyped_storage().resizable() == patched
