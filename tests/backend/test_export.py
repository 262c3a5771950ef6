"""Exported kernels, linked into C programs and compared with the interpreter."""

import ctypes
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import roicomp as rc
from roicomp.backend.targets import find_target
from roicomp.runtime.arrays import element_strides

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
PLAIN = rc.Schedule()
MAP_SHAPE = (2, 19, 17, 21)
HIDDEN = {"backward": [np.empty((*MAP_SHAPE, 0), "uint8")]}

PRELUDE = """
#include <pthread.h>
#include <stdlib.h>
#include <stdio.h>
void *load(const char *path, size_t bytes) {
    void *data = malloc(bytes + 1);
    FILE *file = fopen(path, "rb");
    if (!file || fread(data, 1, bytes, file) != bytes) exit(2);
    return data;
}
void on_threads(void *(*work)(void *), void *call) {
    pthread_t threads[3];
    for (int k = 0; k < 3; k++) pthread_create(threads + k, NULL, work, call);
    for (int k = 0; k < 3; k++) pthread_join(threads[k], NULL);
}
"""


def execute(folder, headers, body, compiler="cc", launcher=(), flags=("-std=c99",)):
    for tool in (compiler, *launcher[:1]):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    includes = "".join(f'#include "{name}.h"\n' for name in headers)
    (folder / "main.c").write_text(f"{includes}{PRELUDE}int main(void) {{\n{body}\nreturn 0;\n}}\n")
    objects = [f"{name}.o" for name in headers]
    command = [compiler, *STRICT, *flags, "main.c", *objects, "-pthread", "-lm", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([*launcher, "./main"], cwd=folder, check=True, stdout=subprocess.PIPE).stdout


def caller(folder, name, args):
    """C that runs an export on three threads, and writes its results' memory to standard output."""
    header = (folder / f"{name}.h").read_text()
    lines = [f"{name}_call call = {{0}};"]
    for field, value in zip(re.findall(r" (in_\w+);", header), args, strict=True):
        if isinstance(value, float):
            lines.append(f"call.{field} = {value};")
            continue
        whole = value if value.base is None else value.base
        whole.tofile(folder / (name + field))
        if value.size:
            lines.append(f'call.{field}.data = load("{name + field}", {whole.nbytes});')
        lines += [f"call.{field}.shape[{k}] = {size};" for k, size in enumerate(value.shape)]
        if f"{field}.strides" in header:
            lines += [f"call.{field}.strides[{k}] = {n};" for k, n in enumerate(element_strides(value))]
    results = [f"call.{field}" for field in re.findall(r" (out_\d+);", header)]
    lines.append(f"if ({name}_prepare(&call, 3)) return 3;")
    lines += [f"{out}.data = malloc({out}.count * sizeof *{out}.data + 1);" for out in results]
    lines.append(f"if ({name}_start(&call, (char *)malloc(call.workspace_bytes + 1) + 1)) return 4;")
    lines.append(f"on_threads({name}_work, &call); if ({name}_finish(&call)) return 5;")
    lines += [f"fwrite({out}.data, sizeof *{out}.data, {out}.count, stdout);" for out in results]
    return "{\n" + "\n".join(lines) + "\n}\n"


def check_exports(folder, cases, target="cpu", schedule=None, **tools):
    """All of the cases link into one program."""
    body = ""
    for name, (function, *args) in cases.items():
        rc.jit(function).lower(*args, target=target, schedule=schedule).export(folder / name)
        body += caller(folder, name, [*args, *HIDDEN.get(name, ())])
    output = execute(folder, cases, body, **tools)
    for name, (function, *args) in cases.items():
        results = rc.interpret(function)(*args)
        for expected in results if isinstance(results, tuple) else [results]:
            found, output = np.frombuffer(output, expected.dtype, expected.size), output[expected.nbytes :]
            tolerance = 4e-3 if expected.dtype == "float16" else 1e-4
            np.testing.assert_allclose(found, expected.ravel("K"), tolerance, tolerance, err_msg=name)
    assert not output


def vector_cases(rng):
    corners = np.sort(rng.uniform(-2, 24, (37, 2, 2)), axis=1).reshape(37, 4)
    boxes = np.c_[rng.integers(0, 2, 37), corners].astype("float32")
    x = rng.random(MAP_SHAPE, "float32")
    nhwc = rng.random((2, 17, 21, 19)).astype("float16").transpose(0, 3, 1, 2)
    photo = rng.integers(0, 256, (2, 3, 17, 21), "uint8")
    grad = rng.random((37, 19, 3, 3), "float32")
    return {
        "dense": (lambda x, boxes: rc.roi_align(x, boxes, 3, 1.0, 2), x, boxes),
        "half": (lambda x, boxes: rc.roi_align(x, boxes, 3, 1.0, 2, channels_last=True), nhwc, boxes),
        "few": (lambda x, boxes: rc.roi_align(x, boxes, (5, 9), 1.0, 1) / 255, photo, boxes),
        "backward": (lambda g, boxes: rc.roi_align_backward(g, boxes, MAP_SHAPE, 1.0, 2), grad, boxes),
        "peaks": (lambda x, temperature: rc.spatial_soft_argmax(x, temperature), x, 0.5),
    }


@pytest.mark.skipif(not find_target("cpu:avx2").runs_here, reason="the default must need more than SSE")
def test_an_older_cpu_is_refused_by_name(tmp_path):
    lowered = rc.jit(rc.relu).lower(rc.Spec([None]))
    lowered.export(tmp_path / "new")
    rc.jit(rc.relu).lower(rc.Spec([None]), target="cpu:sse2").export(tmp_path / "old")
    body = """new_call a = {0}; old_call b = {0};
        int refused = new_prepare(&a, 1);
        printf("%d %d %s", old_prepare(&b, 1), refused, a.error);"""
    assert execute(tmp_path, ["new", "old"], body) == b"0 0 "
    printed = execute(tmp_path, ["new", "old"], body, launcher=["qemu-x86_64", "-cpu", "Nehalem"])
    assert printed.startswith(b"0 1 this code needs a CPU with avx2")


@pytest.mark.slow
def test_neon(tmp_path, rng):
    tools = {"compiler": "aarch64-linux-gnu-gcc", "launcher": ["qemu-aarch64"], "flags": ["-static"]}
    native = platform.machine() == "aarch64"
    check_exports(tmp_path, vector_cases(rng), "cpu:neon", **({} if native else tools))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("cpu", ["dense", "few"]),
        ("cpu:avx512", ["peaks"]),
        ("cpu:avx2", ["backward"]),
        ("cpu:sse2", ["half"]),
    ],
)
def test_targets_that_run_here(tmp_path, rng, target, names):
    if not find_target(target).runs_here:
        pytest.skip(f"this CPU cannot run {target}")
    check_exports(tmp_path, {name: vector_cases(rng)[name] for name in names}, target)


def test_strides_scalars_empty_arrays_and_several_results(tmp_path, rng):
    x = rng.random((3, 8, 9))
    cases = {
        "sliced": (lambda x, gain: (x * gain, x.sum()), x[:, ::2, ::3], 1.5),
        "rows": (lambda x, gain: x * gain, x[:, ::2, :7], np.array(2.0)),
        "empty": (lambda x: x + 1, np.zeros((0, 3))),
    }
    check_exports(tmp_path, cases, schedule=PLAIN)


@pytest.fixture(scope="module")
def pooling():
    specs = rc.Spec((None, 2, None, None), layout="strided_rows"), rc.Spec((None, 5))
    return rc.jit(lambda x, boxes: rc.roi_align(x, boxes, 1)).lower(*specs, schedule=PLAIN)


def test_bad_calls_give_messages(tmp_path, pooling):
    pooling.export(tmp_path / "pool.o")
    body = """
    float x[8] = {0}, boxes[5] = {2.5, 0, 0, 1, 1}, y[2];
    pool_call good = {.in_x = {x, {1, 2, 2, 2}, {8, 4, 2, 1}}, .in_boxes = {boxes, {1, 5}}, .out_0.data = y};
    pool_call call = good;
    if (pool_run(&call, x)) puts(call.error);
    if (pool_prepare(&call, 0)) puts(call.error);
    call.in_x.shape[1] = 3; if (pool_prepare(&call, 1)) puts(call.error);
    call = good; call.in_x.shape[2] = -1; if (pool_prepare(&call, 1)) puts(call.error);
    call = good; call.in_x.strides[3] = 2; if (pool_prepare(&call, 1)) puts(call.error);
    call = good; call.in_x.shape[2] = 0; if (pool_prepare(&call, 1)) puts(call.error);
    call = good; if (pool_prepare(&call, 1)) return 1;
    void *workspace = malloc(call.workspace_bytes);
    if (pool_run(&call, NULL)) puts(call.error);
    call.out_0.data = NULL; if (pool_run(&call, workspace)) puts(call.error);
    call.out_0.data = y; call.in_boxes.shape[0] = 2; if (pool_run(&call, workspace)) puts(call.error);
    call.in_boxes.shape[0] = 1; if (pool_run(&call, workspace)) puts(call.error);
    boxes[0] = 0;
    if (!pool_run(&call, workspace)) printf("recovered%s\\n", call.error);
    """
    expected = [
        "pool_prepare must succeed first",
        "threads must be",
        "in_x must be float32[?, 2, ?, ?]",
        "in_x must have sizes of 0 or more",
        "in_x must have a stride of 1 along axis 3",
        "got N, H, W = 1, 0, 2",
        "the workspace is NULL",
        "out_0.data is NULL",
        "in_boxes.shape has changed; prepare again",
        "row 0 has batch index 2.5",
    ]
    *lines, last = execute(tmp_path, ["pool"], body).decode().splitlines()
    assert last == "recovered"
    for line, part in zip(lines, expected, strict=True):
        assert part in line


def test_users_text_stays_text(tmp_path, pooling):
    message = '*/ "%s %n" ??/ \\ \t\n#error $name'
    quoted = "".join(f"\\{ord(c):02X}" for c in message)
    text = pooling.as_text("loops").replace("boxes: row", quoted + "x" * 300)
    text = re.sub(r"%x\b", "%int.$-", text)
    rc.parse(text).export(tmp_path / "odd")
    body = """
    float x[2] = {0}, boxes[5] = {7, 0, 0, 1, 1}, y[2];
    odd_call call = {.in_int___ = {x, {1, 2, 1, 1}, {2, 1, 1, 1}}, .in_boxes = {boxes, {1, 5}}};
    call.out_0.data = y;
    if (odd_prepare(&call, 1) || odd_run(&call, malloc(call.workspace_bytes))) fputs(call.error, stdout);
    """
    assert execute(tmp_path, ["odd"], body) == (message + "x" * 300).encode()[:255]


def test_the_header_is_cpp_too(tmp_path, pooling):
    pooling.export(tmp_path / "pool")
    body = "pool_call call = {}; if (pool_prepare(&call, 1)) puts(call.error);"
    assert b"in_x must be" in execute(tmp_path, ["pool"], body, "c++", flags=["-std=c++11"])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_shared_library_serves_c_and_other_languages(tmp_path, pooling):
    library, header = pooling.export(tmp_path / "libpool.so", "pool")
    assert (library.name, header.name) == ("libpool.so", "libpool.h")
    loaded, call = ctypes.CDLL(str(library)), ctypes.create_string_buffer(2**12)
    assert loaded.pool_prepare(call, 1) == 1 and b"in_x must be float32" in call.raw
    assert loaded.pool_start and loaded.pool_work and loaded.pool_finish and loaded.pool_run
    library.rename(tmp_path / "libpool.o")  # `execute` links by this name, and the linker looks inside
    body = """
    float x[2] = {3, 5}, boxes[5] = {0, 0, 0, 1, 1}, y[2];
    pool_call call = {.in_x = {x, {1, 2, 1, 1}, {2, 1, 1, 1}}, .in_boxes = {boxes, {1, 5}}, .out_0.data = y};
    if (pool_prepare(&call, 1) || pool_run(&call, malloc(call.workspace_bytes))) return 1;
    printf("%g %g", y[0], y[1]);
    """
    assert execute(tmp_path, ["libpool"], body, flags=[f"-Wl,-rpath,{tmp_path}"]) == b"3 5"


@pytest.mark.parametrize(("compiler", "message"), [("no-such-cc", "set CC"), ("false", "could not link")])
def test_a_missing_or_failing_compiler_writes_nothing(tmp_path, pooling, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(rc.Error, match=message):
        pooling.export(tmp_path / "pool.so")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "2x", "a-b", "é", "a\n", "x */", "roicomp_run", 3])
def test_bad_names(tmp_path, pooling, name):
    with pytest.raises(rc.ArgumentError, match="name must be"):
        pooling.export(tmp_path / "pool", name)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_no_file(tmp_path, pooling):
    (tmp_path / "pool.h").mkdir()
    with pytest.raises(OSError):
        pooling.export(tmp_path / "pool")
    assert not (tmp_path / "pool.o").exists()
