"""Random array programs with aliases, views, mutation and integers, to run both plainly and traced.

A program is Python source. It grows a statement at a time, and keeps those that the plain run accepts.
Its statements round exactly alike everywhere, so only the last few, such as sums, need a tolerance.
"""

import random
import re
import warnings

import numpy as np

import roicomp as rc

FLOATS = ["float16", "float32", "float32", "float64"]
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64", "int64"]
NUMPY_ONLY = ["uint16", "uint32", "uint64"]

NUMBERS = ["2", "3", "-1", "0.5", "-1.5", "True", "100", "2**53 + 1", "s", "-s * 2", "{x}.shape[0]"]
NUMBERS += ["{x}.shape[-1] ** 2 // 3", "{x}.shape[0] / 4", "{x}.shape[0] * np.int64(2)"]
NUMBERS += ["2 ** {x}.shape[0]", "len({x}) << 1", "{x}.shape[-1] // -2", "int({x}.shape[0] * 1.5 + 1)"]
NUMBERS += ["np.float32(1.5)", "np.float64(0.25)", "np.int64(3)", "np.uint8(7)", "np.bool_(True)"]
VIEWS = [
    "{x}",
    "{x}",
    "{x}.T",
    "{x}[0]",
    "{x}[1]",
    "{x}[-1]",
    "{x}[..., 0]",
    "{x}[..., 1]",
    "{x}[1:]",
    "+{x}",
]
VIEWS += [
    "{x}[::-1]",
    "{x}[::2]",
    "{x}[None]",
    "{x}[...]",
    "{x}[:, 0]",
    "{x}.reshape(-1)",
    "{x}.T.reshape(-1)",
]
VIEWS += ["{x}.transpose(0, 1)", "{x}.transpose(1, 0)", "{x}.reshape({x}.shape)", "rc.jit(lambda t: t)({x})"]
VALUES = ["{x} {op} {y}", "{x} {op} {n}", "{n} {op} {x}"] * 4
VALUES += [
    "{x} {op} w",
    "w {op} {x}",
    "{x} {op} w[0]",
    "{x} {op} row",
    "-{x}",
    "abs({x})",
    "{x} ** 1",
    "{x} ** 0",
]
VALUES += ["{x}.copy()", "{x}.clone()", "{x}.astype({t!r})", "{x}.astype({y}.dtype)", "{x}.clip({n}, None)"]
VALUES += [
    "{x}.clip(-300, 300)",
    "{x}.max()",
    "{x}.max(0)",
    "{x}.amax(-1)",
    "{x}.max(axis=-1, keepdims=True)",
]
VALUES += ["rc.relu({x})", "rc.maximum({x}, {y})", "rc.minimum({x}, 3)", "rc.concatenate([{x}, {y}])"]
VALUES += ["rc.jit(lambda t, u: t * u)({x}, {y})", "{x} ** 2"]
NUMPY_VALUES = ["np.maximum({x}, {y})", "np.minimum({x}, {n})", "np.clip({x}, {n}, {y})", "np.square({x})"]
NUMPY_VALUES += ["np.concatenate([{x}, {y}])", "np.stack([{x}, {y}])", "np.stack([{x}, {n}])", "np.abs({x})"]
NUMPY_VALUES += ["np.add({x}, {n})", "{x} * np.add(s, 1)", "np.sqrt({x})"]
VIEWS += ["{x}.squeeze()", "{x}[None].squeeze(0)", "{x}.swapaxes(0, -1)", "{x}.ravel()", "{x}.flatten()"]
VIEWS += ["{x}[({y} * 1).argmax() % 2]"]
VALUES += ["{x} {cmp} {y}", "{x} {cmp} {n}", "{n} {cmp} {x}", "w {cmp} {x}"] * 2
VALUES += ["{x} {bit} {y}", "{x} {bit} {n}", "w {bit} {x}", "~{x}", "({x} > 1) {bit} ({y} < 3)"]
VALUES += ["{x} // {y}", "{x} % {y}", "{x} // {n}", "{x} % {n}", "{n} % {x}", "w // {x}", "{x}.round()"]
VALUES += ["{x}.min()", "{x}.min(0)", "{x}.amin(-1)", "{x}.any()", "{x}.any(0)", "{x}.all(-1)"]
VALUES += ["{x}.argmax()", "{x}.argmax(-1)", "{x}.argmin(0)", "{x}.flatten(1)"]
VALUES += ["{x}[[1, 0, -1]]", "{x}[..., [1, 1]]", "{x}[[0, 1], [1, 0]]", "{x}[0, ..., [1, 0]]", "{x}[:0][[]]"]
VALUES += ["{x}[{y}.argmin(-1) % 2]", "{x}[None, {y}.argmax(0) % 2, ..., None]", "{x}.take({y}.argmax() % 2)"]
NUMPY_VIEWS = ["np.flip({x})", "np.flip({x}, -1)", "np.moveaxis({x}, 0, -1)", "np.expand_dims({x}, (0, -1))"]
NUMPY_VIEWS += ["np.split({x}, 2, -1)[1]", "np.split({x}, [1, 3])[1]", "np.array_split({x}, 3, -1)[0]"]
NUMPY_VIEWS += [
    "np.asarray(w, like={x})",
    "np.squeeze({x})",
    "np.ravel({x})",
    "{x}.astype({t!r}, copy=False)",
]
NUMPY_VALUES += ["np.where({x} > 1, {y}, {n})", "np.where({x}, {n}, 2)", "np.where(w > 0, {x}, {y})"]
NUMPY_VALUES += ["np.logical_and({x}, {y})", "np.logical_or({x}, {n})", "np.logical_not({x})", "np.sign({x})"]
NUMPY_VALUES += ["np.floor({x})", "np.ceil({x})", "np.trunc({x})", "np.round({x})", "np.isfinite({x} / {y})"]
NUMPY_VALUES += ["np.isnan({x})", "np.argmax({x}, keepdims=True)", "np.min({x}, -1)", "divmod({x}, 3)[1]"]
NUMPY_VIEWS += ["np.hsplit({x}, [1])[1]", "np.vsplit({x}, 2)[0]"]
NUMPY_VALUES += ["np.dstack([{x}, {y}])"]
NUMPY_VALUES += ["np.hstack([{x}, {y}])", "np.vstack([{x}, {y}])", "np.column_stack([{x}, {y}])"]
NUMPY_VALUES += [
    "np.zeros_like({x})",
    "np.full_like({x}, 3)",
    "np.ones_like({x}, {t!r})",
    "{x}.repeat(2, -1)",
]
NUMPY_VALUES += [
    "{x} + np.arange({x}.shape[-1])",
    "{x} * np.full({x}.shape, 2)",
    "{x}[np.arange(len({x})) > 0]",
]
NUMPY_VALUES += ["np.arange({x}.shape[0], -1, -2, like={y})", "np.full({x}.shape, {n}, like={y})"]
NUMPY_VALUES += ["np.take_along_axis({x}, {y}.argmax(-1, keepdims=True), -1)", "np.take({x}, [1, 0], -1)"]
NUMPY_VALUES += ["np.pad({x}, (1, 2), {mode!r})", "np.pad({x}, 1, constant_values=(1, 0))"]
NUMPY_VALUES += ["np.pad({x}, (0, -{x}.shape[-1] % 4))", "np.broadcast_to({x}, {y}.shape) * 1"]
EFFECTS = ["{x} {op}= {y}", "{x} {op}= {n}", "{x} {op}= {n}", "{x} {op}= w", "{x} **= 2"] * 6
EFFECTS += ["w += 1", "w[0] = 2", "w[1:] *= 2", "row[0] += 1"] * 3
EFFECTS += ["{x} //= {n}", "{x} %= {y}", "{x} &= {y}"]
EFFECTS += ["other[0] = 1", "w += {x}", "pair.reverse()"]
ENDINGS = ["{x}"] * 6 + [
    "{x}.sum()",
    "{x}.sum(0)",
    "{x}.mean()",
    "{x}.mean(-1)",
    "{x} ** 3",
    "abs({x}) ** -1",
    "{n}",
]
NUMPY_ENDINGS = ["np.log({x})", "np.log2({x})", "np.log10({x})", "np.tanh({x})", "np.sin({x})", "np.cos({x})"]
NUMPY_ENDINGS += ["abs({x}) ** 0.3", "1.01 ** {x}.clip(-9, 9)", "np.linalg.norm({x}.clip(-9, 9), axis=-1)"]
NUMPY_ENDINGS += [
    "np.linspace({x}.clip(-9, 9), {n}, {y}.shape[0])",
    "np.deg2rad({x})",
    "np.round({x} / 4, 2)",
]


def _array(rng, shape, dtype):
    numbers = np.random.default_rng(rng.getrandbits(32))
    if dtype == "bool":
        return numbers.random(shape) < 0.5
    if dtype in FLOATS:
        return (numbers.integers(-32, 33, shape) / 4).astype(dtype)
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if rng.random() < 0.5 else (0, 9)
    return numbers.integers(low, high, shape, dtype, endpoint=True)


class Program:
    def __init__(self, seed, torch=None):
        self.rng = rng = random.Random(seed)
        self.torch, self.dtypes = torch, FLOATS + INTEGERS + ([] if torch else NUMPY_ONLY)
        columns = rng.choice([2, 3, 4, 37])
        shape = (rng.choice([2, 3, columns]), columns)
        shapes = [shape, rng.choice([shape, shape, shape[1:], (2, *shape)]), shape[1:]]
        self.arrays = [_array(rng, shape, rng.choice(self.dtypes)) for shape in shapes]
        self.order, self.lines, self.names, self.own = rng.choice("CCF"), [], ["a", "b"], []
        for _ in range(rng.randint(2, 14)):
            self._grow()
        endings = [self._fill(rng.choice(ENDINGS + ([] if torch else NUMPY_ENDINGS))) for _ in range(4)]
        self.ending = [text for text in endings if self._runs(self.lines, [text])] or ["a"]

    def _fill(self, template):
        rng, names = self.rng, self.names + self.names[2:] * 2 + self.names[-1:] * 3
        x, y = rng.choice(names), rng.choice(names)
        if (
            re.match(r"{x} \S*[*}/%&]= ", template) and rng.random() < 0.8
        ):  # changing an argument, or a view of one, is refused
            x = rng.choice(self.own or names)
        number = f"({rng.choice(NUMBERS).format(x=rng.choice(names))})"
        choices = {"op": "+-**+/", "cmp": ["<", "<=", ">", ">=", "==", "!="], "bit": "&|^", "t": self.dtypes}
        choices["mode"] = ["constant", "edge", "reflect", "symmetric", "wrap"]
        return template.format(x=x, y=y, n=number, **{key: rng.choice(each) for key, each in choices.items()})

    def _grow(self):
        values = VALUES + ([] if self.torch else NUMPY_VALUES)
        views = VIEWS + ([] if self.torch else NUMPY_VIEWS)
        table = self.rng.choice([views, values, values, EFFECTS if self.own else values])
        name, text = f"v{len(self.lines)}", self._fill(self.rng.choice(table))
        line = text if table is EFFECTS else f"{name} = {text}"
        if self._runs([*self.lines, line], ["a" if table is EFFECTS else name]):
            self.lines.append(line)
            self.names += [] if table is EFFECTS else [name]
            if table is values or (table is views and any(own in text for own in self.own)):
                self.own.append(name)

    def _runs(self, lines, ending):
        try:
            self.run(lambda f: f, lines, ending, check_casts=True)
        except Exception:
            return False
        return True

    def source(self, lines=None, ending=None):
        body = [*(self.lines if lines is None else lines), f"return [{', '.join(ending or self.ending)}]"]
        return "\n    ".join(["def f(pair, s):", "global w", "a, b = pair", *body])

    def run(self, engine, lines=None, ending=None, check_casts=False):
        """The results, and all that the program can change."""
        a, b, w = (x.copy(self.order) for x in self.arrays)
        if self.torch:
            a, b, w = map(self.torch.from_numpy, (a, b, w))
        pair, row = [a, b], list(range(len(w)))
        names = {"np": np, "rc": _Interpreted, "w": w, "row": row, "other": a[1]}
        exec(compile(self.source(lines, ending), "program.py", "exec"), names)
        # NumPy leaves it to the machine what a float gives that does not fit the integer type.
        if check_casts and lines and ".astype" in lines[-1]:
            operand = lines[-1].split(" = ")[1].split(".")[0]
            before, after = self.run(engine, lines, [operand, lines[-1].split()[0]])[0]
            if before.dtype.kind == "f" and after.dtype.kind in "iu":
                assert np.all((np.trunc(before) == after) & (np.abs(before) < 2**15))
        with warnings.catch_warnings(action="ignore"):
            return engine(names["f"])(pair, 1.25), [*pair, names["w"], row]


class _Interpreted:
    """Outside a trace, each of roicomp's ops would compile a kernel. These interpret instead."""

    jit = staticmethod(rc.interpret)
    relu, maximum, minimum, concatenate = (
        staticmethod(rc.interpret(op)) for op in (rc.relu, rc.maximum, rc.minimum, rc.concatenate)
    )


def _assert_equal(actual, expected, torch):
    if torch and isinstance(actual, torch.Tensor):
        assert isinstance(expected, torch.Tensor) or np.ndim(expected) == 0  # a number stays a tensor
        actual, expected = actual.numpy(), np.asarray(expected)
    assert type(actual) is type(expected)
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-12}[expected.itemsize]
        # A sum may overflow in one order of its terms, and not in another.
        huge = np.isinf(expected) & (np.sign(expected) * actual > np.finfo(actual.dtype).max / 100)
        actual = np.where(huge, expected, actual)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1).item()
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def agrees(seed, engine, torch=None):
    """True if the traced program equals the plain one, and False if it is refused. Anything else raises."""
    program = Program(seed, torch)
    try:
        expected = program.run(lambda f: f)
        try:
            actual = program.run(engine)
        except rc.TraceError as error:
            assert str(error).startswith(("program.py:", __file__))
            return False
        for results, plain in zip(actual, expected):
            for pair in zip(results, plain, strict=True):
                _assert_equal(*pair, torch)
    except Exception as error:
        error.add_note(f"seed {seed}, on {[str(x.dtype) for x in program.arrays]}:\n{program.source()}")
        raise
    return True
