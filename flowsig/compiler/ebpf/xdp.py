"""The eBPF back end for XDP, where a frame is bare bytes: no offloads, no tag held apart."""

from collections.abc import Iterable

from flowsig.bpf.asm import Alu, Code, Helper
from flowsig.compiler.ebpf import resize, tc
from flowsig.compiler.ebpf.partition import LABEL_FIELDS
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir import values as v
from flowsig.compiler.ir.statements import Label, Point, Statement
from flowsig.compiler.ir.values import Operand, Place

_IFINDEX = 12
_ALWAYS_ZERO = {each.offset_ for each in (v.HAS_OUTER_TAG, v.OUTER_TAG, v.SEGMENT_SIZE)}
_DROP, _PASS = 1, 2
_VERDICTS = {tc.DROPPED: _DROP, tc.NOT_TAKEN: _PASS}
_HELPERS = (
    Helper.GET_PRANDOM_U32,
    Helper.REDIRECT,
    Helper.FIB_LOOKUP,
    Helper.JIFFIES64,
    Helper.XDP_ADJUST_HEAD,
    Helper.XDP_ADJUST_TAIL,
)
_NEEDS_TC = "a PM copies packets"
_HEADROOM = 152
"""The room ahead of a frame: the 192 bytes that some drivers leave, less the kernel's 40."""


class Unsupported(ValueError):
    """The code does something that only tc can."""


def generate(statements: Iterable[Statement]) -> Code:
    """Compiles statements to an XDP program. They give tc's verdicts, which are translated."""
    return _Generator().generate(statements)


def check_headroom(statements: Iterable[Statement]) -> None:
    """Raises Unsupported unless a frame has room for all the headers that the code may add."""
    added = sum(max(each.change, 0) for each in statements if isinstance(each, s.Resize))
    if added > _HEADROOM:
        raise Unsupported(f"its PMs may add {added} bytes of headers, and XDP has {_HEADROOM}")


class _Generator(tc.Generator):
    data, data_end = 0, 4
    load_bytes, store_bytes = Helper.XDP_LOAD_BYTES, Helper.XDP_STORE_BYTES

    def generate(self, statements: Iterable[Statement]) -> Code:
        """Code that no packet reaches, since it has been handed to tc before, may need tc."""
        is_reached, targets = True, set()
        for each in statements:
            if isinstance(each, s.Mark):
                is_reached |= isinstance(each.label, Point) or each.label in targets
            is_reached |= isinstance(each, s.Iterated)
            try:
                self.statement(each)
            except Unsupported:
                if is_reached:
                    raise
            if is_reached and type(each) in LABEL_FIELDS:
                targets.add(getattr(each, LABEL_FIELDS[type(each)]))
            is_reached &= not (isinstance(each, s.Branch) and each.condition is v.ALWAYS)
        return self.asm.assemble()

    def statement(self, statement: Statement) -> None:
        match statement:
            case s.Return(int(verdict)):
                statement = s.Return(_VERDICTS.get(verdict, verdict))
            case s.Write(source, offset, length, short):
                statement = s.Write(source, offset, length, short, balanced=True)
            case s.AdjustChecksum():
                absent = Label()
                self._adjust_in_place(statement, absent)
                self.asm.label(absent)
                return
            case s.Resize() | s.SetLength():
                for each in resize.in_xdp(statement):
                    self.statement(each)
                return
            case s.KernelCall(helper) if helper not in _HELPERS:
                raise Unsupported(_NEEDS_TC)
            case s.Assign(target) if target.root_ is v.CONTEXT:
                raise Unsupported(_NEEDS_TC)
        super().statement(statement)

    def _value(self, value: Operand, register: int) -> None:
        asm = self.asm
        if not (isinstance(value, Place) and value.root_ is v.CONTEXT):
            super()._value(value, register)
        elif value.offset_ == v.PACKET_LENGTH.offset_:
            other = tc.next_register(register)
            asm.load(4, register, tc.CONTEXT_REGISTER, self.data_end)
            asm.load(4, other, tc.CONTEXT_REGISTER, self.data)
            asm.alu(Alu.SUB, register, other)
            asm.alu_immediate(Alu.AND, register, 0xFFFF)
        elif value.offset_ == v.ARRIVAL_IFINDEX.offset_:
            asm.load(4, register, tc.CONTEXT_REGISTER, _IFINDEX)
        elif value.offset_ in _ALWAYS_ZERO:
            asm.constant(register, 0)
        else:
            raise Unsupported(_NEEDS_TC)
