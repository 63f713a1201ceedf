"""Three heads before one tail, and folders of services for them."""

import contextlib
import io
import json
import sqlite3
from pathlib import Path
from typing import NamedTuple

from svcmgrd import main
from tests.lab import Lab

HEADS = ("north", "east", "west")
ADDRESSES = ("192.0.2.11", "192.0.2.12", "192.0.2.13")


def service(number, rules="udp port 69", *, name=None, source=None, head=None, more=""):
    """Service 0 carries the lab's client."""
    at = number % 3 if head is None else head
    return f"""service = "{name or f"s{number}"}"
filter = "{source or f"src net 198.18.{number}.0/24"}"
{more}
[platform.{HEADS[at]}]
address = "{ADDRESSES[at]}"
in = "lan0 10.{10 + at}.0.1"
out = "wan0 10.{10 + at}.1.1"

[platform.dc]
address = "192.0.2.20"
in = "wan{at} 10.{10 + at}.1.2"
out = "lan0 10.20.3.1"

[pm.guard]
on = "{HEADS[at]}"
type = "Firewall"
rules = "{rules}"
"""


def write(folder, numbers=(), name="prod", **files):
    folder.mkdir(parents=True, exist_ok=True)
    if name:
        (folder / "flowsig.toml").write_text(f'name = "{name}"\nheads = {json.dumps(ADDRESSES)}\n')
    for stem, text in ({f"s{each}": service(each) for each in numbers} | files).items():
        (folder / f"{stem}.toml").write_text(text)
    return folder


class Ended(NamedTuple):
    status: int
    out: str
    errors: str

    @property
    def json(self):
        return json.loads(self.out)


class Estate(Lab):
    def run(self, *words, status=0, tenant=None, node="operator"):
        """Runs svcmgrd in this process, which saves the start of an interpreter."""
        folder = self.tenant_folder(tenant) if tenant else self.folder("operator")
        words = ["-c", str(folder / "svcmgrd.conf"), *map(str, words)]
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            result = self.call(node, lambda: main._run(main._arguments(words)))
        ended = Ended(result, out.getvalue(), errors.getvalue())
        assert status in (None, result), ended
        return ended

    def generations(self):
        listed = self.run("--json", "service-list").json["services"]
        return {each["service"]: each["generation"] for each in listed if each["generation"]}

    def rules(self, name):
        return self.run("pm-read", name, "guard", "config").out.strip()

    def clear(self):
        for name in self.generations():
            self.run("delete", name)

    def stored(self, node, table):
        path = Path(self.folder(node), "state/signald.db")
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            return db.execute(f"SELECT * FROM {table}").fetchall()
