"""What no request can carry is refused before any of it is read as rules."""

import pytest

from flowsig.lang import CommandError
from flowsig.lang.datamodel import Catalogue
from flowsig.lang.interpreter import Interpreter
from flowsig.nslp.messages import MAX_REQUEST_BYTES

RULE = "deny src 10.0.0.1 and tcp dst port 23\n"
HEAD = """service = "s"
tenant = "t"
[platform.edge]
address = "192.0.2.11"
in = "lan0 10.10.0.1"
out = "wan0 10.10.1.1"
"""
INTENT = 'service = "s"\ntenant = "t"\nsource = "198.18.0.2"\ndestination = "198.19.0.2"\n'


def never(pm):
    assert not pm.config, "its rules were read"


@pytest.mark.parametrize("start", [HEAD, INTENT], ids=["route", "intent"])
@pytest.mark.parametrize("files", [1, 5])
def test_a_service_file(tmp_path, start, files):
    (tmp_path / "big.rules").write_text(RULE * (4 * MAX_REQUEST_BYTES // files // len(RULE)))
    pms = (f'[pm.wall{n}]\ntype = "Firewall"\nfile = "big.rules"\n' for n in range(files))
    (tmp_path / "a.toml").write_text(start + "".join(pms))
    with pytest.raises(CommandError, match=f"bytes; a request's limit is {MAX_REQUEST_BYTES}"):
        Interpreter(Catalogue(["Firewall"], never)).run_line(f"apply {tmp_path}/a.toml")
