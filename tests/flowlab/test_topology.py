import pytest

from flowlab import domains, plan, topology
from flowlab.record import BadInput
from tests.end_to_end.probes import EXAMPLES

TEXT = (EXAMPLES / "providers.toml").read_text()


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "lab.toml").write_text(text, encoding)
    return topology.read(tmp_path / "lab.toml")


def nodes(found):
    hosts = (plan.host_addresses(each, []) for each in (plan.CLIENT, plan.SERVER))
    return domains.Domains(found, *hosts).nodes


def test_no_inner_network_of_a_provider_touches_another(tmp_path):
    made = nodes(read(tmp_path, TEXT))
    segments = {}
    for node in made.values():
        for nic in node.nics.values():
            if nic.addresses[0].startswith("10."):
                segments.setdefault(nic.segment, set()).add(nic.addresses[0].split(".")[1])
    assert len(segments) == 12 and all(len(each) == 1 for each in segments.values())
    assert [name for name, node in made.items() if node.forwards] == [
        "exchange",
        "router1",
        "router2",
        "router3",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_line_ends_give_the_same(tmp_path, encoding):
    assert read(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == read(tmp_path, TEXT)


def test_a_public_topology_gives_platforms_and_delays(tmp_path):
    text = 'version = 1\nclient = "i1"\nserver = "i4"\n[provider.i]\ntopohub = "topozoo/Abilene"'
    (provider,) = (found := read(tmp_path, text)).providers
    assert (len(provider.platforms), len(provider.links)) == (11, 14)
    assert provider.links[0] == ("i1", "i2", 5.731, 10_000)
    assert len(nodes(found)["i1"].nics) == 4


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('client = "a1"', 'client = "a11"', "no platform 'a11'; did you mean 'a1'"),
        ('client = "a1"', 'client = ["a1", "b1"]', "of several providers"),
        ('client = "a1"', "client = []", "needs 1 or more"),
        ("[provider.beta]", '[provider.beta]\nlans = [["b1", "b1"]]', "each named once"),
        ("version = 1", "version = 2", "version"),
        ('"b3", "c1", 2', '"b3", "b1"', "are of one provider"),
        ('"b3", "c1", 2', '"b3", "c1", "fast"', "is not two platforms"),
        ('["c1", "c2", "c3"]', '["c1", "c2", "c3", "a1"]', "'a1' is taken"),
        ('["c1", "c2", "c3"]', '["c1", "c2", "c3", "x; y"]', "is no name"),
        ('platforms = ["c1"', 'platform = ["c1"', "unknown field `platform`"),
        ('platforms = ["b1", "b2", "b3"]', 'topohub = "../x"', "topohub has no"),
        ("[provider.beta]", "[provider.beta", "line 18"),
    ],
)
def test_a_bad_topology_names_the_cause(tmp_path, old, new, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, TEXT.replace(old, new))
