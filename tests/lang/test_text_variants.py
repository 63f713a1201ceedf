"""Each kind of file means the same however it is saved; an ambiguous one names the cause."""

import codecs
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.lang import CommandError, survey
from flowsig.lang.offline import history
from flowsig.middleboxes import catalogue
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from svcmgrd.output.catalogue import CATALOGUE

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_PM = """service = "s"
platform.p = {{ address = "192.0.2.1", in = "eth0 10.0.0.1", out = "eth1 10.0.1.1" }}
pm.only = {{ type = "{}", file = "{}" }}
"""
CONFIGURATION = """[change-nslp]
platform-id = "edge"
[signald]
service-api-addr = 192.0.2.1
[tenant acme]
nics = lan0 wan0
prefixes = 198.18.0.0/24
"""
CLICK = """define($own 10.20.0.1)
elementclass Pass { input -> Counter -> output }
FromDevice(in) -> CheckIPHeader(14) -> RandomSample(0.5) -> Pass
    -> SetIPAddress($own) -> ToDevice(out);
"""


def route(path):
    return history(path, CATALOGUE).changes[0].request


def in_force(pm_type):
    def read(path):
        path.with_name("s.toml").write_text(ONE_PM.format(pm_type, path.name))
        (pm,) = route(path.with_name("s.toml")).fpr.fpros[0].pms
        return [line.lower() for line in catalogue.describe(pm)]

    return read


# By file name: its text, what it means, and the words that are its commands.
KINDS = {
    "a.svc": ((EXAMPLES / "three-platforms.svc").read_text(), route, r"^[a-z-]+"),
    "a.toml": (
        (EXAMPLES / "three-platforms.toml").read_text(),
        route,
        r"\w+(?= = \")|^\[\w+]|Firewall",
    ),
    "a.conf": (CONFIGURATION, lambda p: replace(settings.read(p), path=None), r"^\[?[a-z-]+"),
    "a.click": (CLICK, in_force("Click"), r"^define|^elementclass|\b[A-Z]\w+"),
    "a.rules": ((EXAMPLES / "web-server.rules").read_text(), in_force("Firewall"), r".+"),
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16 with crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "tabs": lambda text: re.sub(r"(?m)^(\S+) +", "\t\\1\t", text).encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def meaning(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return KINDS[name][1](tmp_path / name)


@pytest.mark.parametrize("way", [*SAVED, "upper case"])
@pytest.mark.parametrize("name", KINDS)
def test_a_file_means_the_same_however_it_is_saved(name, way, tmp_path):
    text, _, commands = KINDS[name]
    upper = re.sub(commands, lambda found: found[0].upper(), text, flags=re.M)
    data = SAVED[way](text) if way in SAVED else upper.encode()
    assert data != text.encode()
    assert meaning(tmp_path, name, data) == meaning(tmp_path, name, text.encode())


@pytest.mark.parametrize(
    ("name", "old", "new", "line"),
    [
        ("a.svc", "up office", "up “office”", 90),
        ("a.svc", "guard  tcp port 23", "guard “tcp port 23”", 23),
        ("a.svc", "10.10.0.1", "10,10.0.1", 10),
        ("a.svc", "50001 10", "50001 2,5", 91),
        ("a.toml", '"acme"', "“acme”", 3),
        ("a.toml", '"acme"', '"acme”', 3),
        ("a.toml", "udp port 69", "“udp port 69”", 14),
        ("a.toml", "10.10.0.1", "10.10,0.1", 6),
        ("a.toml", 'tenant = "acme"', "timeout = 2,5", 3),
        ("a.toml", 'SimpleQueue", config = "4096', 'NAT", config = "10,10.1.1', 13),
        ("a.toml", 'SimpleQueue", config = "4096', 'SignatureMatcher", config = "“GET /”', 13),
        ("a.conf", '"edge"', "“edge”", 2),
        ("a.conf", '"edge"', '"edge”', 2),
        ("a.conf", "wan0", "“wan0”", 6),
        ("a.conf", "acme", "“acme”", 5),
        ("a.conf", "192.0", "192,0", 4),
        ("a.conf", "198.18", "198,18", 7),
        ("a.click", "(in)", "(“in”)", 3),
        ("a.click", "-> Pass", "-> “Pass”", 3),
        ("a.click", "0.5", "0,5", 3),
        ("a.click", "10.20", "10,20", 1),
        ("a.click", "10.20.0.1", "“10.20.0.1”", 1),
        ("a.rules", "allow icmp", "allow “icmp”", 4),
        ("a.rules", "203.0", "203,0", 2),
    ],
)
def test_an_ambiguous_file_names_line_and_cause(name, old, new, line, tmp_path):
    cause = "curly quote" if "”" in new else "a comma"
    with pytest.raises((CommandError, StartError), match=rf"{name}:{line}: .*{cause}"):
        meaning(tmp_path, name, KINDS[name][0].replace(old, new, 1).encode())


def test_curly_quotes_may_stand_in_comments_and_in_straight_quotes(tmp_path):
    text = CLICK.replace("-> Pass", '-> Print("“hi”" /* “so” */) // “so”\n -> Pass')
    assert any("print" in line for line in meaning(tmp_path, "a.click", text.encode()))


def test_a_click_element_may_have_the_upper_case_name_of_a_class(tmp_path):
    text = "FromDevice(in) -> COUNTER -> ToDevice(out); COUNTER :: Paint(1);"
    described = "\n".join(meaning(tmp_path, "a.click", text.encode()))
    assert "counter :: paint" in described and ":: counter" not in described


def test_a_service_file_is_known_by_its_content(tmp_path):
    (tmp_path / "office").write_text(KINDS["a.toml"][0])
    assert survey(tmp_path / "office") == survey(EXAMPLES / "three-platforms.toml")
