"""Records the programs that are loaded, and loads them again under another kernel.

Compiling is slow in an emulator, so a guest runs this file alone, and imports little.
"""

import contextlib
import marshal
import os
import struct
import sys

from flowsig.bpf import syscall
from flowsig.bpf.programs import Hook, Program, VerifierError

_LOADS_A_MAP = (0x18, 1), (0x18, 2)
_ARRAY_OF_MAPS, _PAGE_OF_COUNTERS = 12, (6, 4, 128, 64, 0)
_MAX_ROWS = 64
"""The verifier does not ask how many rows a table has, and small ones are made faster."""


@contextlib.contextmanager
def recorded():
    """Gives a list that grows by each program. Maps go by their places in its own list of them."""
    programs, load = [], Program.load

    def recording(name, instructions, callbacks=(), kind=Hook.TC):
        code, descriptors = bytearray(instructions), {}
        for at, descriptor in _map_loads(instructions):
            struct.pack_into("i", code, at, descriptors.setdefault(descriptor, len(descriptors)))
        forms = (struct.unpack("I4x4I", syscall.information(each, 24)) for each in descriptors)
        maps = tuple((*each[:3], min(each[3], _MAX_ROWS), each[4]) for each in forms)
        programs.append((name, int(kind), bytes(code), tuple(callbacks), maps))
        return load(name, instructions, callbacks, kind)

    original, Program.load = vars(Program)["load"], recording
    try:
        yield programs
    finally:
        Program.load = original


def _map_loads(instructions):
    """Where each map's number stands, and the number."""
    for at, (opcode, registers, number) in enumerate(struct.iter_unpack("BB2xi", instructions)):
        if (opcode, registers >> 4) in _LOADS_A_MAP:
            yield 8 * at + 4, number


def _made(form):
    inner = _made(_PAGE_OF_COUNTERS) if form[0] == _ARRAY_OF_MAPS else 0
    try:
        return syscall.bpf(syscall.Command.MAP_CREATE, struct.pack("6I", *form, inner))
    finally:
        if inner:
            os.close(inner)


def steps_of(program):
    """How many steps the verifier takes, or why it refuses."""
    name, kind, instructions, callbacks, maps = program
    made = [_made(each) for each in maps]
    code = bytearray(instructions)
    for at, number in _map_loads(instructions):
        struct.pack_into("i", code, at, made[number])
    try:
        with Program.load(name, bytes(code), callbacks, Hook(kind)) as loaded:
            return loaded.verified_steps
    except VerifierError as error:
        return str(error)
    finally:
        for each in made:
            os.close(each)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as given, open(sys.argv[2], "wb") as results:
        marshal.dump([steps_of(each) for each in marshal.load(given)], results)
