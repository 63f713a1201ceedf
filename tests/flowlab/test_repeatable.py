"""One file gives the same lab each time, whatever order Python's sets have in that run."""

from tests.end_to_end.probes import EXAMPLES
from tests.lab import Lab


def test_the_addresses_are_the_same_in_every_run(monkeypatch):
    seen = []
    for seed in "123":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        with Lab(EXAMPLES / "three-platforms.svc", "--no-daemons") as lab:
            nics = (
                (name, *nic) for name, node in lab.nodes.items() for nic in node["nics"].items()
            )
            seen.append({(node, name): nic["addresses"] for node, name, nic in nics})
    assert seen[0] == seen[1] == seen[2]
