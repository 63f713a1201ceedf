"""A thin binding of bpf(2), with an assembler. It knows nothing of Flowsig's packets or services.

Start with `syscall`, the system call itself. `maps` and `programs` wrap the two kinds of kernel
object, and `asm` assembles instructions. `generating` has the calls that only flowbench needs.
"""
