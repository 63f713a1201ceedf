"""Which files a folder takes, what its manifest says, and the options of plan and apply."""

import pytest

from flowsig import lang
from flowsig.lang import CommandError, Interpreter
from flowsig.lang.completion import completions
from tests.end_to_end.estate import ADDRESSES, service, write


def step(line):
    (planned,) = Interpreter().run_line(line)
    return planned.step


def stems(folder):
    return sorted(file.rpartition("/")[2] for file in step(f"apply {folder}").services)


def test_subfolders_count_unless_hidden_ignored_or_named_by_themselves(tmp_path):
    net = write(tmp_path / "net", [0], pyproject="[tool]")
    (net / "flowsig.toml").write_text('name = "prod"\nignore = ["pyproject.toml", "./old*/"]')
    write(net / "deep/er", [1], name="")
    write(net / ".git", [2], name="")
    write(net / "old-ones", [3], name="")
    write(net / "test", [4], name="test")
    (net / "S5.TOML").write_text(service(5))
    (net / "linked").symlink_to(write(tmp_path / "outside", [6], name=""))
    (net / "deep/loop").symlink_to(net)
    assert stems(net) == ["S5.TOML", "s0.toml", "s1.toml", "s6.toml"]
    files = "deep/er/s1", "old-ones/s3", "test/s4", "linked/s6"
    names = [lang.load(net / f"{each}.toml").wanted.folder for each in files]
    assert names == ["prod", "", "test", "prod"]
    assert step(f"apply {net}/deep/er").name == "prod"


def test_a_manifest_outside_the_checkout_is_not_its_own(tmp_path):
    inner = write(write(tmp_path) / "checkout", [0], name="")
    (inner / ".git").mkdir()
    assert step(f"apply {inner}").name == ""


def test_a_service_file_may_be_called_flowsig_toml(tmp_path):
    assert stems(write(tmp_path, [0], name="", flowsig=service(1))) == ["flowsig.toml", "s0.toml"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_windows_saves_it(tmp_path, encoding):
    text = f'NAME = "prod"\r\nHeads = ["{ADDRESSES[0]}", "[fd00::1]:7"]\r\n'
    (write(tmp_path, [0], name="") / "flowsig.toml").write_bytes(text.encode(encoding))
    found = step(f"apply --prune {tmp_path}")
    assert (found.name, found.heads) == ("prod", ((ADDRESSES[0], 50001), ("fd00::1", 7)))


@pytest.mark.parametrize(
    ("files", "rest", "cause"),
    [
        ({"cut": ""}, "", "cut.toml:1: .*service"),
        ({"typo": service(1).replace("service", "servce")}, "", "did you mean 'service'"),
        ({"twin": service(0)}, "", "twin.toml:1: .*s0.toml has the same service"),
        ({"flowsig": 'heads = "192.0.2.99"'}, "", "s0.toml:1: its head, 192.0.2.11 port 50001, is"),
        ({"flowsig": 'heads = "edge"'}, "", "flowsig.toml:1: 'edge' is not an IP address"),
        ({"flowsig": 'name = "a b"'}, "", "flowsig.toml:1: a folder's name"),
        ({"flowsig": "version = 2\nnew = 1"}, "", "reads version 1, not 2"),
        ({}, "3", "no generation"),
        ({}, "--prun", "did you mean '--prune'"),
        ({}, "--prune=no", "takes no value"),
        ({}, "--confirm", "takes a value"),
        ({}, "--confirm 0", "1 to 86400"),
        ({}, "--confirm 5 --prune", "does not go back"),
        (
            {"b": 'service = "b"\nsource = "10.0.0.1"\ndestination = "10.0.0.2"'},
            "--confirm 5",
            "broker",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, files, rest, cause):
    with pytest.raises(CommandError, match=cause):
        step(f"apply {write(tmp_path, [0], **files)} {rest}")


def test_delete_and_confirm_take_a_name_unless_it_looks_like_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "shop", [0]).parent)
    assert step("delete shop 3").expected == 3
    assert step("delete shop/s0.toml").request.service == "s0"
    assert step("confirm shop").is_confirmation and step("confirm s0").request.service == "s0"
    with pytest.raises(CommandError, match=r"cannot read s0\.toml"):
        step("delete s0.toml")


@pytest.mark.parametrize(
    ("line", "topic"), [("?", ""), ("? plan", "plan"), ("plan ?", "plan"), ("pm-add?", "pm-add")]
)
def test_a_question_mark_asks_for_help(line, topic):
    assert step(line).command == topic


def test_completion_passes_the_earlier_words_on():
    def running(kind, before):
        return [f"{kind}-of-{before.get('service')}-{before.get('pm')}"]

    model = Interpreter().model
    assert completions(model, "pm-write a b ", "ha", running) == ["handler-of-a-b", "handlers"]
    assert completions(model, "apply --confirm 5 net ", "--p") == ["--prune"]
