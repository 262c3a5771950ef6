"""Compiles are few and announced. Each test counts them on the logger, with empty caches."""

import logging
import warnings

import numpy as np
import pytest

import roicomp as rc
from roicomp.runtime import cache, launch_cache
from roicomp.trace import announcing, execution
from tests.support import assert_close, in_layout

rng = np.random.default_rng(0)
BOXES = np.array([[0, 1, 2, 7, 6], [1, 3, 0, 9, 8], [1, -2, 1, 30, 25]])


@pytest.fixture
def compiles(caplog, tmp_path, monkeypatch):
    """A function that gives the log's lines since it was last called."""
    monkeypatch.setenv("ROICOMP_CACHE_DIR", str(tmp_path))
    for cached in (execution.kernel_for, cache._slot, announcing._history):
        cached.cache_clear()
    launch_cache.forget()
    caplog.set_level(logging.INFO, "roicomp")

    def taken():
        lines = caplog.messages
        caplog.clear()
        return lines

    return taken


def test_each_compile_is_logged_with_what_was_new(compiles):
    x = np.ones(3, "float32")
    for each in (x, x[:2], x.astype("float64")):
        rc.relu(each)
    first, second = compiles()
    assert first.startswith("compiled relu in ") and second.endswith("is float64, not float32")
    rc.jit(rc.exp).lower(x).compile()
    assert len(compiles()) == 1


def test_one_cause_of_many_compiles_warns_once_at_the_user_s_line(compiles):
    def scaled(factor):
        return rc.jit(lambda x: x * factor)(np.ones(3, "float32"))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(scaled(k + 0.5), len(caught))[1] for k in range(8)]
    assert counts == [0] * 5 + [1] * 3 and len(compiles()) == 8
    assert "the value of constant keeps changing" in str(caught[0].message) and caught[0].filename == __file__


def test_different_functions_with_the_same_ops_do_not_warn(compiles):
    x = np.ones(3, "float32")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for k in range(4):
            rc.jit(lambda x, k=k: x * (k + 0.5))(x)
            rc.jit(lambda x, k=k: x * (k + 0.25))(x)
    assert len(compiles()) == 8


def test_small_calls_and_crops_share_one_kernel(compiles):
    for channels, size in [(3, (40, 33)), (1, (5, 70)), (4, (17, 12)), (5, (2, 3)), (19, 1), (2, (1, 129))]:
        x = rng.random((2, channels, 23, 41), "float32")
        assert_close(rc.roi_align(x, BOXES, size), rc.interpret(rc.roi_align)(x, BOXES, size))
    (line,) = compiles()
    assert line.startswith("compiled align for any size in ")


@pytest.mark.parametrize("layout", ["contiguous", pytest.param("channels_last", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "op", ["roi_pool", *(pytest.param(op, marks=pytest.mark.slow) for op in ("roi_align", "crop_and_resize"))]
)
def test_small_calls_share_their_gradients_too(compiles, op, layout):
    boxes = BOXES / [1, 20, 20, 20, 20] if op == "crop_and_resize" else BOXES
    for channels, size in [(5, (2, 3)), (33, (1, 1)), (6, (5, 1)), (16, (1, 9))]:
        x = in_layout(rng.random((2, channels, 13, 21), "float32"), layout)
        grad = rng.random((3, channels, *size), "float32")

        def both(x, grad=grad, size=size):
            y, pull = rc.vjp(lambda x: getattr(rc, op)(x, boxes, size), x)
            return y, pull(grad)[0]

        for found, expected in zip(both(x), rc.interpret(both)(x)):
            assert_close(found, expected)
    assert len(compiles()) == 2


def test_a_shared_gradient_checks_the_sizes_that_are_no_longer_compiled_in():
    x, grad = np.ones((2, 5, 9, 9), "float32"), np.ones((3, 5, 2, 2), "float32")
    with pytest.raises(rc.ArgumentError, match="grad must have shape"):
        rc.roi_align_backward(grad[:, :4], BOXES, x.shape)
    with pytest.raises(rc.Error, match="shape"):
        rc.vjp(lambda x: rc.roi_pool(x, BOXES, 2), x)[1](grad[:, :, :1])


@pytest.mark.slow
def test_crops_of_a_frame_share_one_kernel(compiles):
    frames = rng.integers(0, 256, (2, 23, 41, 3), "uint8").transpose(0, 3, 1, 2)
    for size in [(40, 33), (3, 12), (17, 130)]:
        out = np.empty((3, 3, *size), "float32")
        assert rc.roi_align(frames, BOXES, size, 1.0, 2, out=out) is out
        assert_close(out, rc.interpret(rc.roi_align)(frames, BOXES, size, 1.0, 2))
    assert len(compiles()) == 1


def test_an_empty_list_of_boxes_compiles_nothing(compiles):
    frame, none = np.zeros((9, 9, 3), "uint8"), np.array([])
    batch = rc.jit(lambda frame, boxes: rc.resized_crop(frame, boxes, 4) / np.float32(255))(frame, none)
    assert (batch.shape, batch.dtype) == ((0, 4, 4, 3), np.float32)
    assert rc.nms([], [], 0.5).dtype == np.int64 and not compiles()


def test_a_detectors_columns_compile_once_for_any_count(compiles):
    rows, masks = np.float32([[1, 1, 7, 6, 0.5], [1, 1, 7, 7, 0.9]]), np.ones((2, 2, 2), "float32")
    assert [rc.nms(rows[:k, :4], rows[:k, 4], 0.5).tolist() for k in range(3)] == [[], [0], [1]]
    for boxes in (rows[:, :4], rows[:, :4].astype(int), rows[:, :4].tolist()):
        assert (rc.paste_masks(masks, boxes, 9) == rc.interpret(rc.paste_masks)(masks, boxes, 9)).all()
    assert len(compiles()) == 2


def test_the_type_and_strides_of_boxes_compile_nothing(compiles):
    x = rng.random((2, 2, 9, 11), "float32")
    f = rc.jit(lambda x, boxes: rc.roi_pool(x, boxes, 2) * 2)
    wide, expected = np.repeat(BOXES, 2, axis=1), rc.interpret(f)(x, BOXES)
    for boxes in (
        BOXES.astype("float32"),
        BOXES,
        BOXES.astype("float16"),
        wide[:, ::2],
        np.asfortranarray(BOXES / 1),
    ):
        assert_close(f(x, boxes), expected)
    assert len(compiles()) == 1
    with pytest.raises(rc.ArgumentError, match=r"batch index 0\.5"):
        f(x, BOXES + 0.5)
    assert np.isnan(f(x, BOXES * [1, 1, 1, 1e300, 1])).all()


def test_float_indices_and_integer_fractions_compile_only_to_raise(compiles):
    x, whole = rng.random((2, 1, 9, 11), "float32"), np.array([[0, 0, 1, 1]] * 2)
    expected = rc.crop_and_resize(x, whole.astype("float32"), 2, batch_index=np.array([1, 0]))
    for index in (np.float32([1, 0]), np.float64([1, 0]), np.uint64([1, 0])):
        assert_close(rc.crop_and_resize(x, whole, 2, batch_index=index), expected)
    assert len(compiles()) == 1
    with pytest.raises(rc.ArgumentError, match=r"batch index 0\.5"):
        rc.crop_and_resize(x, whole, 2, batch_index=np.float32([0.5, 0]))
    with pytest.raises(rc.ArgumentError, match="look like pixels"):
        rc.crop_and_resize(x, whole * 5, 2, batch_index=np.float32([1, 0]))


def test_boxes_with_another_use_keep_their_type():
    boxes = BOXES + [0, 1e-12, 0, 0, 0]
    f = rc.jit(lambda x, boxes: (rc.roi_pool(x, boxes, 1), boxes[:, 1:]))
    np.testing.assert_array_equal(f(np.ones((2, 1, 4, 4), "float32"), boxes)[1], boxes[:, 1:])


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_after_precompile_no_size_compiles(compiles, order):
    def service(boxes, side):
        x = np.ones(np.take((2, 16, side, side), order), "float32").transpose(np.argsort(order))
        return rc.roi_align(x, np.resize(BOXES, (boxes, 5)), 2, 1.0, 1).shape

    service(3, 9)  # so that `precompile` meets a call that is cached already
    assert rc.precompile(service, 3, 9) == (3, 16, 2, 2) and len(compiles()) >= 3
    for boxes, side in [(0, 9), (1, 1), (1, 9), (4, 200), (400, 20), (40, 300)]:
        service(boxes, side)
    assert not compiles()


def test_the_shared_gradient_of_a_maximum_adds_straight_to_its_argmax(compiles, monkeypatch):
    lower, passes = execution.lower, []

    def recording(*args, **options):
        lowered = lower(*args, **options)
        passes.append([each.name for each in lowered.schedule])
        return lowered

    y, pull = rc.vjp(lambda x: rc.roi_pool(x, BOXES, 2), rng.random((2, 3, 13, 21), "float32"))
    monkeypatch.setattr(execution, "lower", recording)
    pull(y)
    assert "for any size" in compiles()[-1] and "roi-add-at-argmax" in passes[0]


def test_the_channels_last_gradient_of_a_crop_keeps_its_own_kernel(compiles):
    """The shared one takes twice as long."""
    rc.roi_align_backward(np.ones((3, 3, 20, 20), "float32"), BOXES, (2, 3, 200, 200), channels_last=True)
    (line,) = compiles()
    assert "for any size" not in line
