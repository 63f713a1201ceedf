"""An eBPF assembler (RFC 9669) with symbolic labels. It leaves out code that nothing reaches."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, chain

R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, FP = range(11)
STACK_BYTES = 512
MAX_JUMP = 2**15 - 1
MAX_MAPS = 64
MAX_TAIL_CALLS = 33

_INSTRUCTION = struct.Struct("<BBhi")
_LD, _LDX, _ST, _STX, _ALU32, _JMP, _, _ALU64 = range(8)
_SIZE = {4: 0x00, 2: 0x08, 1: 0x10, 8: 0x18}
_FROM_REGISTER = 0x08
_MEMORY, _ATOMIC = 0x60, 0xC0
_CALL, _EXIT, _TO_BIG_ENDIAN = 0x80, 0x90, 0xD8
_FETCH, _COMPARE_EXCHANGE = 0x01, 0xF1
_PSEUDO_MAP_FD, _PSEUDO_MAP_VALUE, _PSEUDO_FUNCTION = 1, 2, 4
_GOTO = (_JMP, 0, 0, 0)
_SECTION_BITS = 24

_Instruction = tuple[int, int, int, int]


class BudgetError(ValueError):
    """A program needs more of something than the kernel allows."""


class Alu(IntEnum):
    """The arithmetic operations, each with its bits of the opcode."""

    ADD = 0x00
    SUB = 0x10
    MUL = 0x20
    DIV = 0x30
    OR = 0x40
    AND = 0x50
    LSH = 0x60
    RSH = 0x70
    MOD = 0x90
    XOR = 0xA0
    MOV = 0xB0


class Jump(IntEnum):
    """The conditional jumps, each with its bits of the opcode. All compare unsigned numbers."""

    EQ = 0x10
    GT = 0x20
    GE = 0x30
    NE = 0x50
    LT = 0xA0
    LE = 0xB0


_OPPOSITE: dict[int, int] = {Jump.EQ: Jump.NE, Jump.GT: Jump.LE, Jump.GE: Jump.LT}
_OPPOSITE |= {other: one for one, other in _OPPOSITE.items()}


class Helper(IntEnum):
    """The kernel's helper functions, numbered as in linux/bpf.h. Linux 6.1 has them all."""

    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    KTIME_GET_NS = 5
    GET_PRANDOM_U32 = 7
    SKB_STORE_BYTES = 9
    L4_CSUM_REPLACE = 11
    TAIL_CALL = 12
    CLONE_REDIRECT = 13
    SKB_VLAN_PUSH = 18
    SKB_VLAN_POP = 19
    SKB_GET_TUNNEL_KEY = 20
    SKB_SET_TUNNEL_KEY = 21
    REDIRECT = 23
    SKB_LOAD_BYTES = 26
    CSUM_DIFF = 28
    SKB_CHANGE_TAIL = 38
    SKB_CHANGE_HEAD = 43
    XDP_ADJUST_HEAD = 44
    SKB_ADJUST_ROOM = 50
    XDP_ADJUST_TAIL = 65
    FIB_LOOKUP = 69
    JIFFIES64 = 118
    REDIRECT_NEIGH = 152
    KTIME_GET_COARSE_NS = 160
    LOOP = 181
    XDP_LOAD_BYTES = 189
    XDP_STORE_BYTES = 190
    SKB_SET_TSTAMP = 192


def fits_immediate(value: int) -> bool:
    """Whether an instruction can hold the value. An immediate has 32 bits, and is sign-extended."""
    return -(2**31) <= value < 2**31


@dataclass(frozen=True, slots=True)
class Code:
    """An assembled program that still refers to its maps by name."""

    instructions: bytes
    maps: tuple[tuple[int, str], ...]
    callbacks: tuple[int, ...] = ()
    """The position of the first instruction of each callback function."""
    steps: int = 0
    """An estimate of the verifier's work, in which a bounded loop counts once for each round."""

    def __len__(self) -> int:
        return len(self.instructions) // _INSTRUCTION.size

    def link(self, descriptors: Mapping[str, int]) -> bytes:
        """Returns the instructions with each map's descriptor filled in, ready to be loaded."""
        linked = bytearray(self.instructions)
        for position, name in self.maps:
            struct.pack_into("<i", linked, position * _INSTRUCTION.size + 4, descriptors[name])
        return bytes(linked)


class Assembler:
    """Collects the instructions of one function. `assemble` resolves its labels.

    Code that seldom runs goes into a later section, so that the usual path is short and straight.
    Until `assemble`, a position has its section's number in its high bits.
    """

    def __init__(self) -> None:
        self._code: list[_Instruction] = []
        self._sections, self._depth, self._count = [self._code], 0, 0
        self._marked: dict[int, list[Hashable]] = {}
        self._targets: dict[int, Hashable] = {}
        self._labels: dict[Hashable, int] = {}
        self._jumps: dict[Hashable, list[int]] = {}
        self._maps: list[tuple[int, str]] = []
        # The verifier refuses a program with an instruction that cannot be reached.
        self._reachable = True
        self._callbacks: list[tuple[int, Assembler]] = []
        self._repeated = 0
        self._steps_at: dict[Hashable, int] = {}

    def alu(self, operation: Alu, target: int, source: int) -> None:
        self._emit(_ALU64 | operation | _FROM_REGISTER, target, source)

    def alu_immediate(self, operation: Alu, target: int, value: int) -> None:
        self._emit(_ALU64 | operation, target, immediate=value)

    def constant(self, target: int, value: int) -> None:
        if fits_immediate(value):
            self.alu_immediate(Alu.MOV, target, value)
            return
        low, high = struct.unpack("<ii", struct.pack("<Q", value % 2**64))
        if high:
            self._emit(_LD | _SIZE[8], target, immediate=low)
            self._emit(0, immediate=high)
        else:
            self._emit(_ALU32 | Alu.MOV, target, immediate=low)

    def map(self, target: int, name: str, is_row: bool = False) -> None:
        """Loads a map's address, or with `is_row` that of an array's only row."""
        if self._reachable:
            self._maps.append((self._here(), name))
        self._emit(_LD | _SIZE[8], target, _PSEUDO_MAP_VALUE if is_row else _PSEUDO_MAP_FD)
        self._emit(0)

    def callback(self, target: int, function: Assembler) -> None:
        """Loads the address of another function."""
        if self._reachable:
            self._callbacks.append((self._here(), function))
        self._emit(_LD | _SIZE[8], target, _PSEUDO_FUNCTION)
        self._emit(0)

    def repeats(self, label: Hashable, rounds: int) -> None:
        """Records that the verifier walks the code since the label `rounds` times."""
        self._repeated += (self._count + self._repeated - self._steps_at[label]) * (rounds - 1)

    def to_big_endian(self, target: int, size: int) -> None:
        self._emit(_ALU32 | _TO_BIG_ENDIAN, target, immediate=8 * size)

    def load(self, size: int, target: int, base: int, offset: int) -> None:
        self._emit(_LDX | _MEMORY | _SIZE[size], target, base, offset)

    def store(self, size: int, base: int, offset: int, source: int) -> None:
        self._emit(_STX | _MEMORY | _SIZE[size], base, source, offset)

    def store_immediate(self, size: int, base: int, offset: int, value: int) -> None:
        self._emit(_ST | _MEMORY | _SIZE[size], base, 0, offset, value)

    def touch_stack(self) -> None:
        """Writes to the stack, as the function's first instruction. See `deepen_stack`."""
        self.store_immediate(8, FP, -8, 0)

    def deepen_stack(self, offset: int) -> None:
        """Moves the write of `touch_stack` down, so that the stack has this offset from the start.

        Linux 6.12 refuses a program with "BUG backtracking" if a helper's write grows the stack.
        """
        opcode, registers, deepest, value = self._sections[0][0]
        self._sections[0][0] = (opcode, registers, min(deepest, offset & -8), value)

    def fetch_add(self, size: int, base: int, offset: int, source: int) -> None:
        self._emit(_STX | _ATOMIC | _SIZE[size], base, source, offset, Alu.ADD | _FETCH)

    def compare_exchange(self, size: int, base: int, offset: int, source: int) -> None:
        """Swaps atomically. R0 holds the expected value before, and the value found after."""
        self._emit(_STX | _ATOMIC | _SIZE[size], base, source, offset, _COMPARE_EXCHANGE)

    def call(self, helper: Helper) -> None:
        self._emit(_JMP | _CALL, immediate=helper)

    def exit(self) -> None:
        self._emit(_JMP | _EXIT)
        self._reachable = False

    def goto(self, label: Hashable) -> None:
        self._refer(label)
        self._emit(_JMP)
        self._reachable = False

    def jump(self, test: Jump, left: int, right: int, label: Hashable) -> None:
        self._refer(label)
        self._emit(_JMP | test | _FROM_REGISTER, left, right)

    def jump_immediate(self, test: Jump, left: int, value: int, label: Hashable) -> None:
        self._refer(label)
        self._emit(_JMP | test, left, immediate=value)

    def label(self, label: Hashable) -> None:
        if self._jumps.get(label):
            self._reachable = True
            if self._code and self._code[-1] == _GOTO:
                self._spare_goto(label)
        here = self._labels[label] = self._here()
        self._marked.setdefault(here, []).append(label)
        self._steps_at[label] = self._count + self._repeated

    def _spare_goto(self, label: Hashable) -> None:
        """Removes the last instruction if it leads to this label, or a branch only skips it."""
        last = self._here() - 1
        target = self._targets[last]
        if target != label:
            is_entered = any(map(self._jumps.get, self._marked.get(last, ())))
            if is_entered or self._targets.get(last - 1) != label or self._code[-2] == _GOTO:
                return
            opcode, registers, _, immediate = self._code[-2]
            self._code[-2] = (opcode & 0x0F | _OPPOSITE[opcode & 0xF0], registers, 0, immediate)
            self._jumps[label].remove(last - 1)
            self._jumps[target].append(last - 1)
            self._targets[last - 1] = target
        self._jumps[target].remove(last)
        del self._code[-1], self._targets[last]
        self._count -= 1
        moved = self._marked.pop(last + 1, [])
        self._labels.update(dict.fromkeys(moved, last))
        self._marked.setdefault(last, []).extend(moved)

    def begin_seldom(self) -> None:
        """What follows, up to `end_seldom`, is put behind the code around it."""
        self._switch(self._depth + 1)

    def end_seldom(self) -> None:
        self._switch(self._depth - 1)

    def _switch(self, depth: int) -> None:
        onward = object()
        self.goto(onward)
        if depth == len(self._sections):
            self._sections.append([])
        self._depth, self._code = depth, self._sections[depth]
        self.label(onward)

    def _here(self) -> int:
        return self._depth << _SECTION_BITS | len(self._code)

    def assemble(self) -> Code:
        """Appends the callbacks and resolves the jumps. Raises BudgetError past a kernel limit."""
        code = list(chain.from_iterable(self._sections))
        firsts = list(accumulate(map(len, self._sections), initial=0))

        def placed(position: int) -> int:
            return firsts[position >> _SECTION_BITS] + (position & (1 << _SECTION_BITS) - 1)

        maps = [(placed(position), name) for position, name in self._maps]
        starts: list[int] = []
        end, steps, functions = len(code), len(code) + self._repeated, []
        for unplaced, function in self._callbacks:
            position, made = placed(unplaced), function.assemble()
            code[position] = (*code[position][:3], end - position - 1)
            maps += ((end + at, name) for at, name in made.maps)
            starts += (end + at for at in (0, *made.callbacks))
            functions.append(made.instructions)
            # The verifier walks a callback until it learns nothing new.
            end, steps = end + len(made), steps + 3 * made.steps
        if len({name for _, name in maps}) > MAX_MAPS:
            raise BudgetError(f"the program needs more than {MAX_MAPS} maps")
        for label, positions in self._jumps.items():
            if label not in self._labels:
                raise TypeError("a jump leads to a label that is not marked in its function")
            target = placed(self._labels[label])
            for position in map(placed, positions):
                distance = target - position - 1
                if abs(distance) > MAX_JUMP:
                    raise BudgetError(f"the program jumps over more than {MAX_JUMP} instructions")
                opcode, registers, _, immediate = code[position]
                code[position] = (opcode, registers, distance, immediate)
        pack = _INSTRUCTION.pack
        instructions = b"".join([pack(*each) for each in code] + functions)
        return Code(instructions, tuple(maps), tuple(starts), steps)

    def _refer(self, label: Hashable) -> None:
        if self._reachable:
            self._jumps.setdefault(label, []).append(self._here())
            self._targets[self._here()] = label

    def _emit(
        self, opcode: int, target: int = 0, source: int = 0, offset: int = 0, immediate: int = 0
    ) -> None:
        if self._reachable:
            self._code.append((opcode, source << 4 | target, offset, immediate))
            self._count += 1
