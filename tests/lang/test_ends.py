"""What a service file may say of the replicas of a head or a tail."""

import pytest

from flowsig.fpr.standby import switched
from flowsig.lang import CommandError
from flowsig.nslp.model import ActionKind
from tests.lang.test_service_files import EXAMPLES, assert_round_trips, read

PAIR = (EXAMPLES / "redundant-pair.toml").read_text()
INSIDE = 'floating = ["10.10.0.1", "fd00:10::1"]'
STANDBY = '"lan0 10.10.0.3"'


@pytest.mark.parametrize("name", ["pair", "ends", "bgp"])
def test_what_replicas_share_is_exported(name):
    assert_round_trips(EXAMPLES / f"redundant-{name}.toml")


def test_floating_addresses_move_to_the_replica():
    fpr = read(PAIR).fpr
    moved = switched(fpr, fpr.standbys[0])
    actions = moved.fpros[0].actions_of(ActionKind.FLOATING)
    assert [(each.interface, each.address) for each in actions] == [
        ("right-in", "10.10.0.1"),
        ("right-in", "fd00:10::1"),
        ("right-out", "10.10.1.1"),
        ("right-out", "fd00:11::1"),
    ]
    assert not moved.standbys[0].fpro.actions


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (INSIDE, "wire = true", "would make a loop"),
        (INSIDE, 'dns = "www.example.org"', "leads to one host's address"),
        (INSIDE, 'border = { peer = "10.9.0.1", id = 5, secret = "open" }', "a border leads to"),
        (INSIDE, 'floating = "10.10.0.2"', "own 10.10.0.2 cannot float"),
        (INSIDE, 'floating = "10.10.0.3"', "own address 10.10.0.3 cannot float"),
        (INSIDE, 'floating = "10.10.1.1"', "10.10.1.1 floats twice"),
        (INSIDE, 'floating = "fd00:10::1"', "must have the family of 10.10.0.2"),
        (INSIDE, 'floating = ["10.10.0.1", "10.10.0.9"]', "takes one of the actions"),
        (INSIDE, 'announce = "10.0.0.1/8"', "not a prefix without host bits"),
        (INSIDE, 'announce = "::/0"', "must have the family of 10.10.0.2"),
        (STANDBY, '"lan0 10.10.0.2"', "both have the address 10.10.0.2"),
        (STANDBY, '"lan0 fd00:10::3"', "a counterpart with an address of the same family"),
        (STANDBY, f'{{ nic = "lan0", address = "10.10.0.3", {INSIDE} }}', "state them there"),
    ],
)
def test_a_replica_that_could_not_take_over_is_refused(old, new, cause):
    with pytest.raises(CommandError, match=cause):
        read(PAIR.replace(old, new))
