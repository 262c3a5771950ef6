"""Runs the LLVM IR of CUDA kernels on the CPU, and checks every memory access.

Only the intrinsics are swapped. Each thread is a fibre that runs alone until its next barrier, in a shuffled
order. A log of the accesses shows races and stray addresses, whether or not they changed this run's result.
"""

import ctypes
import functools
import platform
import re
import uuid

import llvmlite.binding as llvm
import numpy as np

from roicomp.backend.targets import find_target
from roicomp.gpu.ptx import INTRINSICS
from roicomp.runtime.kernel import linker

AVAILABLE = platform.libc_ver()[0] == "glibc"
"""Fibres come from glibc's makecontext."""
LOG_ENTRIES = 2**23
STACK_BYTES, CONTEXT_BYTES, MAX_THREADS = 2**16, 2**13, 1024

# The state's words: thread, block, barrier reached, log's length, log, this fibre, the scheduler.
THREAD, BLOCK, BARRIER, LENGTH, LOG, FIBRE, SCHEDULER = range(7)
RUNTIME = f"""
@state = global [8 x i64] zeroinitializer
declare i32 @swapcontext(ptr, ptr)

define i32 @position(i64 %which) {{
  %word = getelementptr i64, ptr @state, i64 %which
  %value = load i32, ptr %word
  ret i32 %value
}}

define void @barrier(i64 %number) {{
  store i64 %number, ptr getelementptr (i64, ptr @state, i64 {BARRIER})
  %fibre = load ptr, ptr getelementptr (i64, ptr @state, i64 {FIBRE})
  %scheduler = load ptr, ptr getelementptr (i64, ptr @state, i64 {SCHEDULER})
  call i32 @swapcontext(ptr %fibre, ptr %scheduler)
  ret void
}}

define void @note(ptr %pointer, i64 %size_and_write) {{
  %length = load i64, ptr getelementptr (i64, ptr @state, i64 {LENGTH})
  %log = load ptr, ptr getelementptr (i64, ptr @state, i64 {LOG})
  %wrapped = and i64 %length, {LOG_ENTRIES - 1}
  %slot = getelementptr i64, ptr %log, i64 %wrapped
  %address = ptrtoint ptr %pointer to i64
  %shifted = shl i64 %address, 8
  %entry = or i64 %shifted, %size_and_write
  store i64 %entry, ptr %slot
  %next = add i64 %length, 1
  store i64 %next, ptr getelementptr (i64, ptr @state, i64 {LENGTH})
  ret void
}}
"""


class KernelFault(AssertionError):
    pass


def for_the_host(text):
    def noted(access):
        flags = 2 * int(access["size"]) + (access["verb"] == "store")
        return f"  call void @note(ptr {access['pointer']}, i64 {flags})\n{access[0]}"

    access = r'^.*\b(?P<verb>load|store) .*, ptr (?P<pointer>%"[^"]+"), align (?P<size>\d+)$'
    text = re.sub(access, noted, text, flags=re.MULTILINE)
    text = re.sub(r"^(target |declare .*nvvm).*$", "", text, flags=re.MULTILINE)
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "", text)
    text = re.sub(r"ptx_kernel |byval\(.*?\) |internal addrspace\(3\) ", "", text)
    text = re.sub(r"addrspacecast .* addrspace\(3\)\*", "bitcast ptr", text)
    for name, word in (("thread", THREAD), ("block", BLOCK)):
        text = text.replace(f'@"{INTRINSICS[name]}"()', f"@position(i64 {word})")
    barrier = re.escape(f'@"{INTRINSICS["barrier"]}"(i32 0)')
    return re.sub(barrier, lambda found: f"@barrier(i64 {found.start()})", text) + RUNTIME


class Context(ctypes.Structure):
    """The start of ucontext_t."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("flags", "link", "stack", "stack_flags", "stack_size")]


class Machine:
    """What all modules share."""

    def __init__(self):
        host = find_target("cpu")
        host.machine()  # starts LLVM
        options = {"cpu": host.cpu, "features": host.features, "opt": 0, "reloc": "pic", "codemodel": "small"}
        self.compiler = llvm.Target.from_triple(host.triple).create_target_machine(**options)
        self.jit, self.libc = linker(), ctypes.CDLL(None)
        self.libc.getcontext.argtypes = [ctypes.c_void_p]
        self.libc.swapcontext.argtypes = [ctypes.c_void_p] * 2
        self.libc.makecontext.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
        self.log = np.empty(LOG_ENTRIES, np.uint64)
        self.stacks = np.empty((MAX_THREADS, STACK_BYTES), np.uint8)
        self.contexts = np.zeros((MAX_THREADS + 1, CONTEXT_BYTES), np.uint8)
        *self.fibres, self.scheduler = (row.ctypes.data for row in self.contexts)
        self.first_stack = self.stacks.ctypes.data
        for fibre in self.fibres:
            self.libc.getcontext(fibre)

    def start(self, thread, kernel, parameter):
        context = Context.from_address(self.fibres[thread])
        context.link, context.stack_size = self.scheduler, STACK_BYTES
        context.stack = self.first_stack + thread * STACK_BYTES
        self.libc.makecontext(self.fibres[thread], kernel, 1, parameter)


machine = functools.cache(Machine)


class Module:
    def __init__(self, text):
        self.machine = machine()
        found = re.findall(r'void @"(\w+)"\(ptr byval\(\[(\d+) .*maxntid"="(\d+)"', text)
        self.kernels = {name: (8 * int(words), int(threads)) for name, words, threads in found}
        """Each one's parameter bytes and threads."""
        module = llvm.parse_assembly(for_the_host(text), llvm.create_context())
        module.triple = self.machine.compiler.triple
        module.verify()
        size_of = self.machine.compiler.target_data.get_abi_size
        shared = {g.name: size_of(g.global_value_type) for g in module.global_variables if g.name != "state"}
        builder = llvm.JITLibraryBuilder().add_object_img(self.machine.compiler.emit_object(module))
        for name in ("state", *shared, *self.kernels):
            builder.export_symbol(name)
        self.library = builder.add_current_process().link(self.machine.jit, uuid.uuid4().hex)
        self.shared = [(self.library[name], size) for name, size in shared.items()]
        self.state = (ctypes.c_int64 * 8).from_address(self.library["state"])

    def launch(self, name, blocks, threads, parameter, allocations, rng):
        """`allocations` are the (address, bytes) of global memory."""
        state, machine, turns = self.state, self.machine, []
        words = ctypes.create_string_buffer(parameter)
        state[LENGTH] = 0
        state[LOG], state[SCHEDULER] = machine.log.ctypes.data, machine.scheduler
        kernel, switch = self.library[name], machine.libc.swapcontext
        for block in rng.permutation(blocks).tolist():
            for address, size in self.shared:
                ctypes.memset(address, 0xFF, size)
            for thread in range(threads):
                machine.start(thread, kernel, words)
            state[BLOCK], phase, reached = block, 0, {None}
            while reached != {0}:
                reached = set()
                for thread in rng.permutation(threads).tolist():
                    state[THREAD], state[FIBRE], state[BARRIER] = thread, machine.fibres[thread], 0
                    switch(machine.scheduler, machine.fibres[thread])
                    reached.add(state[BARRIER])
                    turns.append((state[LENGTH], block, phase, thread))
                if len(reached) > 1:
                    raise KernelFault(f"{name}: the threads of block {block} wait at different barriers")
                phase += 1
        assert state[LENGTH] <= LOG_ENTRIES, "this test is too large to simulate"
        self.check(name, np.array(turns), allocations)

    def check(self, name, turns, allocations):
        log = self.machine.log[: turns[-1, 0]].view(np.int64)
        turn = np.repeat(np.arange(len(turns)), np.diff(turns[:, 0], prepend=0))
        address, size, write = log >> 8, log >> 1 & 127, log & 1

        def within(regions):
            starts, sizes = np.array(sorted([(-(2**62), 0), *regions])).T
            k = np.searchsorted(starts, address, "right") - 1
            return address + size <= starts[k] + sizes[k]

        own_stack = (address - self.machine.first_stack) // STACK_BYTES == turns[turn, 3]
        is_global, is_shared = within(allocations), within(self.shared)
        if not (is_global | is_shared | own_stack).all() or (address % size).any():
            raise KernelFault(f"{name}: an access is out of bounds or misaligned")
        # Turns ran by block, then by phase, so a stable sort keeps those together for each address.
        order = np.flatnonzero(~own_stack & np.isin(address, address[write == 1]))
        order = order[np.argsort(address[order], kind="stable")]
        address, write, is_global = address[order], write[order], is_global[order]
        _, block, phase, thread = turns[turn[order]].T
        if _collide([address[is_global]], block[is_global], write[is_global]):
            raise KernelFault(f"{name}: a race between blocks")
        if _collide([address, block, phase], thread, write):
            raise KernelFault(f"{name}: a race between threads, with no barrier between them")


def _collide(keys, party, write):
    """Whether a run of equal keys has a write and more than one party."""
    if not len(party):
        return False
    starts = np.flatnonzero(np.any([np.diff(key, prepend=-1) for key in keys], axis=0))
    several = np.minimum.reduceat(party, starts) != np.maximum.reduceat(party, starts)
    return bool((several & (np.maximum.reduceat(write, starts) == 1)).any())
