"""The eBPF instruction for each of the IR's operators."""

from flowsig.bpf.asm import Alu, Jump

ALU = {
    "+": Alu.ADD,
    "-": Alu.SUB,
    "*": Alu.MUL,
    "/": Alu.DIV,
    "%": Alu.MOD,
    "&": Alu.AND,
    "|": Alu.OR,
    "^": Alu.XOR,
    "<<": Alu.LSH,
    ">>": Alu.RSH,
}
JUMP_IF_FALSE_AND_IF_TRUE = {
    "==": (Jump.NE, Jump.EQ),
    "!=": (Jump.EQ, Jump.NE),
    "<": (Jump.GE, Jump.LT),
    "<=": (Jump.GT, Jump.LE),
    ">": (Jump.LE, Jump.GT),
    ">=": (Jump.LT, Jump.GE),
}
