"""Small FPRs for tests that need no lab."""

from msgspec.structs import replace

from flowsig.nslp.model import (
    Action,
    ActionKind,
    Connection,
    Direction,
    Fpr,
    Fpro,
    Interface,
    Pm,
    Standby,
)


def chain(platforms, rule="udp port 9"):
    """A firewall with this rule on each platform, and a tunnel between neighbours."""
    names = [platform.name for platform in platforms]
    fpros = []
    for index, platform in enumerate(platforms):
        name = platform.name
        actions = []
        if index:
            up = names[index - 1]
            actions.append(
                Action(
                    f"{name}.up", ActionKind.TUN_UPSTREAM, f"{name}.in", f"{up}.down", f"{up}.out"
                )
            )
        for down in names[index + 1 : index + 2]:
            actions.append(
                Action(
                    f"{name}.down",
                    ActionKind.TUN_DOWNSTREAM,
                    f"{name}.out",
                    f"{down}.up",
                    f"{down}.in",
                )
            )
        ports = (
            Interface(f"{name}.a", "eth0", Direction.INGRESS, number=1),
            Interface(f"{name}.b", "eth1", Direction.EGRESS, number=2),
        )
        fpros.append(
            Fpro(
                platform,
                (
                    Interface(
                        f"{name}.in", "eth0", Direction.INGRESS, f"198.51.100.{2 * index + 1}"
                    ),
                    Interface(
                        f"{name}.out", "eth1", Direction.EGRESS, f"198.51.100.{2 * index + 2}"
                    ),
                ),
                (Pm(f"{name}.wall", "Firewall", ports, rule),),
                (
                    Connection(f"{name}.1", f"{name}.in", f"{name}.a"),
                    Connection(f"{name}.2", f"{name}.a", f"{name}.b", f"{name}.wall"),
                    Connection(f"{name}.3", f"{name}.b", f"{name}.out"),
                ),
                tuple(actions),
            )
        )
    return Fpr("chain", tuple(fpros))


def staged(stages, rule="udp port 9", active=()):
    """A chain through the first platform of each stage. The others are its replicas."""
    standbys = []
    for first, *others in stages:
        for platform in others:
            fpro, net = chain([platform], rule).fpros[0], f"203.0.113.{len(standbys) + 1}"
            interfaces = (replace(e, address=f"{net}{at}") for at, e in enumerate(fpro.interfaces))
            fpro = replace(fpro, interfaces=tuple(interfaces))
            standbys.append(Standby(first.name, fpro, platform.name in active))
    return replace(chain([each[0] for each in stages], rule), standbys=tuple(standbys))
