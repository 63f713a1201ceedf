"""Runs the same IR in the kernel and in the interpreter."""

import contextlib

from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import tc
from flowsig.compiler.interpreter import Interpreter
from flowsig.middleboxes import catalogue
from flowsig.middleboxes.firewall import Firewall
from flowsig.nslp.model import Direction, Interface, Pm
from flowsig.pm.packet import parse
from flowsig.pm.standalone.runner import HOST, Standalone

PASSED, DROPPED, UNREADABLE = "passed", "dropped", "unreadable"
PORTS = (("eth0", "ingress"), ("eth1", "egress"))


@contextlib.contextmanager
def both_engines(b, *tables):
    """Gives a function from a frame to (verdict, frame), which fails unless the two agree."""
    interpreter = Interpreter()
    with contextlib.ExitStack() as stack:
        maps = {
            each.name: stack.enter_context(contextlib.closing(Map.create(tc.map_spec(each))))
            for each in tables
        }
        code = tc.generate(b.statements)
        linked = code.link({name: each.descriptor for name, each in maps.items()})
        program = stack.enter_context(Program.load("test", linked, code.callbacks))

        def run(frame):
            outcome = program.run(bytes(frame))
            assert outcome == interpreter.run(b.statements, bytes(frame)), bytes(frame).hex()
            return outcome

        yield run


def pm_of(kind, config="", ports=PORTS):
    """A port is an Interface, or (NIC, direction)."""
    made = tuple(
        each
        if isinstance(each, Interface)
        else Interface(f"port{at}", each[0], Direction(each[1]), number=at)
        for at, each in enumerate(ports)
    )
    return Pm("pm", kind, made, config)


class _Both:
    """Does all to two objects, and fails unless they give the same."""

    def __init__(self, *twins):
        vars(self)["twins"] = twins

    def __setattr__(self, name, value):
        for each in self.twins:
            setattr(each, name, value)

    def __getattr__(self, name):
        found = [getattr(each, name) for each in self.twins]
        if name == "tables":
            return _Both(*found)
        if not callable(found[0]):
            return _same(name, *found)
        order = sorted if name == "items" else lambda result: result
        return lambda *given, **named: _same(
            (name, given), *(order(each(*given, **named)) for each in found)
        )


def _same(what, kernel, interpreter):
    assert kernel == interpreter, f"{what}: kernel {kernel!r}, interpreter {interpreter!r}"
    return kernel


@contextlib.contextmanager
def both_of(module, sets=()):
    with (
        Standalone(module, "kernel", sets) as kernel,
        Standalone(module, "interp", sets) as interpreter,
    ):
        yield _Both(kernel, interpreter)


def both(kind, config="", ports=PORTS, sets=()):
    """A Standalone that runs on both engines."""
    return both_of(catalogue.configure(pm_of(kind, config, ports)), sets)


class _GuardedFirewall(Firewall):
    """As on a platform, it never sees what cannot be read."""

    def write(self, ctx):
        arrivals = ctx.arrivals
        ctx.arrivals = [each._replace(point=ctx.b.point()) for each in arrivals]
        for outer, inner in zip(arrivals, ctx.arrivals, strict=True):
            ctx.b.enter(outer.point)
            ctx.b.go(inner.point, ctx.packet.unknown == parse.Unknown.NOTHING)
            ctx.to_host()
        super().write(ctx)


@contextlib.contextmanager
def firewall(config, is_return=False):
    """Gives a function from a frame to its verdict."""

    def verdict(frame):
        outputs = box.push(bytes(frame).ljust(54, b"\0"), int(is_return))
        return DROPPED if not outputs else UNREADABLE if outputs[0].port == HOST else PASSED

    with both_of(_GuardedFirewall(pm_of("Firewall", config))) as box:
        yield verdict
