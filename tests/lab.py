"""A lab for end-to-end tests, over the flowlab command.

with Lab(file) as lab:
    lab.exec("operator", "svcmgrd", "-k", file)
    listener = lab.socket("server")
"""

import itertools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from flowlab import kernel, network, programs, record

FLOWLAB = str(Path(sys.executable).with_name("flowlab"))
CLIENT, CLIENT6 = "198.18.0.2", "fd00:18::2"
SERVER, SERVER6 = "198.19.0.2", "fd00:19::2"
_numbers = itertools.count()


def flowlab(*arguments, check=True, timeout=120, **options):
    """Output is captured as text; a failure shows it."""
    return _run([FLOWLAB, *map(str, arguments)], check, timeout, **options)


def _run(command, check=True, timeout=120, **options):
    options.setdefault("text", True)
    done = subprocess.run(command, capture_output=True, timeout=timeout, **options)
    if check and done.returncode:
        raise AssertionError(f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def from_checkout(folder):
    """The words ahead of a command that make it run another release, from that checkout."""
    paths = (Path(folder, each) for each in (".", "service-manager", "service-broker", "tools"))
    return "env", f"PYTHONPATH={':'.join(map(str, paths))}"


def last_logged(name, lines=60):
    """The last lines of all the lab's daemons, by time. Their logs go with the lab."""
    lab = record.load(name)
    found = [
        (line[:300], f"{label} {path.stem}")
        for label, node in lab.nodes.items()
        for path in lab.folder(node).glob("log/*.log")
        for line in path.read_text(errors="replace").splitlines()[-lines:]
        if line[:4].isdigit()
    ]
    last = (f"{whose}: {line}" for line, whose in sorted(found)[-lines:])
    return "\n".join([f"The logs of lab {name} end with:", *last])


class Lab:
    def __init__(self, file, *options, checkout=None):
        """`options` go to `flowlab up`, such as "--no-daemons".

        With `checkout`, the platforms and brokers run the release in that folder.
        """
        self._checkout = checkout
        options += ("--no-daemons",) * bool(checkout)
        self.name = f"test{os.getpid()}-{next(_numbers)}"
        self._up = ("up", file, "--name", self.name, *options)
        self._processes = []
        self._sockets = []

    def __enter__(self):
        self.notes = flowlab(*self._up).stderr
        shown = self.show()
        self.nodes, self._switch = shown["nodes"], shown["switch"]
        if self._checkout:
            try:
                self._start_from(from_checkout(self._checkout))
            except BaseException:
                self.__exit__()
                raise
        return self

    def _start_from(self, release):
        nodes = record.load(self.name).nodes
        for name, node in nodes.items():
            if node.etcd:
                data = f"--data-dir={self.folder(name) / 'etcd'}"
                self.popen(name, "etcd", data, *node.etcd, stderr=subprocess.DEVNULL)
        brokers = [name for name, node in nodes.items() if node.is_broker]
        platforms = [name for name, node in nodes.items() if node.is_platform]
        for program, names in (("svcbrokerd", brokers), ("sigmgr", platforms)):
            with ThreadPoolExecutor() as pool:
                starts = [pool.submit(self.exec, e, *release, program, "start") for e in names]
            for each in starts:
                each.result()

    def __exit__(self, _kind=None, failure=None, _traceback=None):
        if failure is not None:
            failure.add_note(last_logged(self.name))
        for each in self._sockets:
            each.close()
        flowlab("down", self.name)
        for process in self._processes:
            process.kill()
            with process:
                pass

    def show(self):
        return json.loads(flowlab("show", self.name, "--json").stdout)

    def pids(self, node):
        """Of the daemons that run now."""
        return self.show()["nodes"][node]["pids"]

    def folder(self, node):
        """Holds sigmgr.conf, svcmgrd.conf, pki/, log/ and state/."""
        return Path(self.nodes[node]["folder"])

    def tenant_folder(self, tenant):
        """Holds svcmgrd.conf and pki/."""
        return record.load(self.name).tenant_folder(tenant)

    def reboot(self, *nodes):
        """Takes "--all" too."""
        flowlab("reboot", self.name, *nodes)

    def exec(self, node, *command, **options):
        """Takes `check=False`, `timeout`, `input` and the rest of subprocess.run's options."""
        # What `flowlab exec` does, without the start of one more interpreter for each command.
        lab = record.load(self.name)
        arguments, env = programs.on_node(lab, lab.node(node), [*map(str, command)], FLOWLAB)
        return _run(arguments, env=env, **options)

    def popen(self, node, *command, **options):
        """The process is the command itself; it ends with the lab at the latest."""
        command = [FLOWLAB, "exec", self.name, node, *map(str, command)]
        self._processes.append(subprocess.Popen(command, **options))
        return self._processes[-1]

    def call(self, node, function, *arguments, **options):
        """Runs a function on the node's network. Sockets and processes that it makes stay there."""
        return _call(self.nodes[node]["namespace"], function, *arguments, **options)

    def socket(self, node, family=socket.AF_INET, kind=socket.SOCK_STREAM, protocol=0, timeout=5):
        """Closed with the lab."""
        made = self.call(node, socket.socket, family, kind, protocol)
        made.settimeout(timeout)
        self._sockets.append(made)
        return made

    def own(self, node, prefix):
        """Lets the client or server use every address of a prefix within its range."""
        self.call(node, kernel.ip, [f"route add local {prefix} dev lo"])

    def set_link(self, node, nic, *, up):
        """Pulls the cable out or plugs it in; the node keeps its routes."""
        port = self.nodes[node]["nics"][nic]["switch_port"]
        _call(self._switch, kernel.ip, [f"link set dev {port} {'up' if up else 'down'}"])

    def set_mtu(self, node, nic, mtu):
        """Of the NIC and of its port on the switch."""
        port = self.nodes[node]["nics"][nic]["switch_port"]
        _call(self._switch, kernel.ip, [f"link set dev {port} mtu {mtu}"])
        self.call(node, kernel.ip, [f"link set dev {nic} mtu {mtu}"])

    def delete_nic(self, node, nic):
        self.call(node, kernel.ip, [f"link delete dev {nic}"])

    def make_nic_again(self, node, nic):
        """With the addresses and routes that it had, and a new index."""
        lab = record.load(self.name)
        whole = lab.nodes[node]
        routes = [each for each in whole.routes if each.nic == nic]
        part = replace(whole, nics={nic: whole.nics[nic]}, routes=routes, wire_nics=[])
        self.call(node, network.plug, lab, [part])

    def set_offloads(self, *, on):
        """Checksum and segmentation offloads, on every NIC of every node. Needs ethtool."""
        state = "on" if on else "off"
        features = [word for each in ("rx", "tx", "sg", "tso", "gso") for word in (each, state)]
        for name, node in self.nodes.items():
            for nic in node["nics"]:
                command = ["ethtool", "-K", nic, *features]
                self.call(name, subprocess.run, command, check=True, capture_output=True)


def _call(namespace, function, *arguments, **options):
    def there():
        with kernel.inside(namespace):
            return function(*arguments, **options)

    # Never in the main thread: `flowlab down` ends every process that it finds inside the lab.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(there).result()
