"""IR as text: it resumes at every stage, reads as people save it, and is refused with a line and a column."""

import random
import re

import numpy as np
import pytest

import roicomp as rc

X = np.random.default_rng(0).random((2, 3, 9, 11), "float32")
BOXES = np.array([[0, 1, 2, 7, 6], [1, 0.5, 0, 9, 8]], "float32")
PLAIN = rc.Schedule()


@rc.jit
def head(x, boxes):
    return rc.relu(rc.roi_align(x, boxes, 2, 0.5, 2) - 0.375).mean(axis=(2, 3))


@rc.jit
def medley(x, boxes):
    pooled = rc.roi_pool(x, boxes, 2).astype("float16").transpose(0, 2, 3, 1).max(axis=1)
    return rc.concatenate([pooled, pooled * 2], axis=1), rc.spatial_soft_argmax(x)


@pytest.fixture(scope="module")
def lowered():
    return head.lower(X, BOXES, schedule=PLAIN)


@pytest.fixture(scope="module")
def text(lowered):
    return lowered.as_text("roi")


def position(text, part):
    lines = text[: text.index(part)].split("\n")
    return len(lines), len(lines[-1]) + 1


@pytest.mark.parametrize("stage", ["roi", "taps", "loops"])
def test_text_resumes_and_edits_count(lowered, stage):
    text = lowered.as_text(stage)
    expected = rc.interpret(head)(X, BOXES)
    np.testing.assert_allclose(rc.parse(text, schedule=PLAIN).compile()(X, BOXES), expected, rtol=1e-5)
    edited = rc.parse(text.replace("3.750000e-01", "-1.0"), schedule=PLAIN).compile()
    expected = rc.interpret(rc.roi_align)(X, BOXES, 2, 0.5, 2).mean(axis=(2, 3)) + 1
    np.testing.assert_allclose(edited(X, BOXES), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"// café\n{text}".replace("\n", "\r"),
        lambda text: text.replace("  ", "\t").encode("utf-8-sig"),
    ],
)
def test_text_as_people_save_it(text, resave):
    assert rc.parse(resave(text), schedule=PLAIN).as_text("roi") == text


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("roi.relu", "roi.rely", "roi.rely"),  # the parser
        ('mode = "avg"', 'mode = "median"', "mode must be avg"),  # a verifier
        ("roi.relu", "math.sin", "cannot compile math.sin"),  # a lowering
    ],
)
def test_errors_name_the_line(text, old, new, reason, line_end):
    line, _ = position(text, old)
    with pytest.raises(rc.IRError, match=rf"(?s)^head.mlir:{line}:\d+: .*{reason}") as caught:
        rc.parse(text.replace(old, new).replace("\n", line_end), name="head.mlir")
    assert new in str(caught.value).splitlines()[-2]


def test_the_back_end_names_the_line(lowered):
    text = lowered.as_text("loops").replace("arith.subf", "math.atan2")
    line, _ = position(text, "math.atan2")
    with pytest.raises(rc.IRError, match=rf"^<text>:{line}:\d+: cannot compile math.atan2"):
        rc.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1:1: "),
        ("\n  %a = arith.constant 1 : index", "2:3: a program must be exactly one func.func"),
        ("builtin.module {" * 2000, r"1:\d+: this nests too deeply"),
        ("\xa0builtin.module {}", r"1:1: .*\\xa0"),
        ("builtin.module {}".encode("utf-16"), "1:1: save the file as UTF-8"),
    ],
    ids=["empty", "no function", "deep", "invisible", "utf-16"],
)
def test_text_that_is_no_program(text, message):
    with pytest.raises(rc.IRError, match=f"^<text>:{message}"):
        rc.parse(text)


def test_parse_takes_text_not_a_path(tmp_path):
    with pytest.raises(rc.ArgumentTypeError, match="must be a str"):
        rc.parse(tmp_path)


TOKEN = re.compile(r'%\w+|"[^"]*"|-?\d+(?:\.\d+e[+-]\d+)?|[a-z]+\.\w+|(?<=x)[a-z]+\d+|[A-Za-z_]\w*|\S')
NUMBERS = ["0", "1", "-1", "3", "16384", "2147483648", "9223372036854775807", "1" + "0" * 30, "1.0e+300"]


def mutated(text, chance):
    """Mostly a token swapped for one of its kind, since that gets past the parser."""
    tokens, lines = list(TOKEN.finditer(text)), text.split("\n")
    token, kind = chance.choice(tokens), chance.random()
    if kind < 0.1:
        lines.insert(chance.randrange(len(lines)), lines.pop(chance.randrange(len(lines))))
        return "\n".join(lines)
    if kind < 0.2:
        new = chance.choice(["", "\0", "é", token[0] * 2, chance.choice(tokens)[0]])
    elif token[0][0] in "-?0123456789":
        new = chance.choice([*NUMBERS, "?"])
    else:
        new = chance.choice([other[0] for other in tokens if other[0][0] == token[0][0]])
    return text[: token.start()] + new + text[token.end() :]


@pytest.mark.slow
def test_mutated_text_compiles_or_is_refused_at_a_line(text, request):
    chance, compiled, refused = random.Random(0), 0, 0
    texts = [text, medley.lower(X, BOXES, schedule=PLAIN).as_text("roi")]
    for k in range(3000 if request.config.getoption("exhaustive") else 400):
        original = texts[k % 2]
        if (mutant := mutated(original, chance)) == original:
            continue
        try:
            compiled += bool(rc.parse(mutant, schedule=None if k % 10 < 2 else PLAIN).binary().code)
        except rc.IRError as error:
            place = re.match(r"<text>:(\d+):\d+: \S", str(error))
            assert place and int(place[1]) <= mutant.count("\n") + 1, mutant
            refused += 1
    assert compiled > 5 and refused > 50
