"""The Click language, and the arguments of elements."""

import random

import pytest

from clickc import running
from flowsig.click import language
from flowsig.click.language import ClickError
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from tests.click.generated import configuration


def read(text, **defined):
    graph = language.read(text, {"A", "B"}, defined)
    edges = {f"{s.element}[{s.number}] [{t.number}]{t.element}" for s, t, _ in graph.edges}
    return {each.name: each.config for each in graph.nodes}, {e.replace("[0]", "") for e in edges}


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("A -> B", {"A@1 B@2"}),
        ("x :: A; y :: B; x [1] -> [2] y", {"x[1] [2]y"}),
        ("x -> y  x, y :: A", {"x y"}),
        ("x, y, z :: A; x, y -> z", {"x z", "y z"}),
        ("x, y, z :: A; x => y, z", {"x y", "x[1] z"}),
        ("x, y :: A; x [1-2] => [3,] y", {"x[1] [3]y", "x[2] [4]y"}),
        ("x, y :: A; x [0,1] => y", {"x y", "x[1] [1]y"}),
        ("x :: A => ([0] -> [1]; [1] -> y :: B ->) => z :: A", {"x [1]z", "x[1] y", "y z"}),
        ("x :: A -> c :: { input -> y :: B -> output } -> z :: A", {"x c/y", "c/y z"}),
        ("elementclass W { -> }; x :: A -> W -> W -> y :: B", {"x y"}),
        ("elementclass Other A; Other -> /* -> */ B // -> A\n# 1 'cpp'\n", {"Other@1 B@2"}),
    ],
)
def test_connections(text, edges):
    assert read(text)[1] == edges


def test_variables_are_scoped_where_a_class_is_defined():
    text = """
        require(compact_config)
        define($x 1, $list a b c)
        elementclass Inner { e :: A($x) }
        elementclass Outer { $x, KEY $k, __REST__ $r | i :: Inner; e :: A($x|$k|$r) }
        o :: Outer(2, more, KEY 3, yet more);
        q :: A("$x" '$x' ${list[1]} ${none-4} $none (,\\<)>"("))
    """
    assert read(text)[0] == {
        "o/i/e": "1",
        "o/e": "2|3|more, yet more",
        "q": """"1" '$x' b 4 $none (,\\<)>"(")""",
    }
    assert read(text, x="9")[0]["o/i/e"] == "9"


def test_overloading_goes_by_arguments_and_ports():
    text = """
        elementclass C { e :: A(none) || $p | e :: A(one) || input -> e :: A(fed) }
        elementclass C { $p, $q | e :: A(two) || ... }
        w :: C; x :: C(1); y :: C(1, 2); s :: B -> z :: C
    """
    assert read(text)[0] == {"w/e": "none", "x/e": "one", "y/e": "two", "s": "", "z/e": "fed"}


BOMB = "elementclass C0 { Idle }" + "".join(
    f"elementclass C{n + 1} {{ C{n}; C{n} }}" for n in range(25)
)
GROWING = "elementclass C0 { $a | Idle }" + "".join(
    f"elementclass C{n + 1} {{ $a | C{n}({'$a' * 50}) }}" for n in range(9)
)


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("Idle\n  -> Countr -> Discard", (2, 6), "'Countr' is neither.*did you mean 'Counter'"),
        ("Idle -> Block(1) -> Discard", (1, 9), "class 'Block' is not supported"),
        ("Idle -> Strip(14 -> Discard", (1, 14), "'\\(' is never closed"),
        ('Idle -> Print("x) -> Discard', (1, 15), "quote is never closed"),
        ("Idle -> Discard /* x", (1, 17), "has no '\\*/'"),
        ("Idle -> ;", (1, 9), "expected an element, not ';'"),
        ("x :: Idle;\nx :: Idle", (2, 1), "already declared, in line 1"),
        ("Idle -> c :: Counter", (1, 9), "c :: Counter: its output 0 is not connected"),
        ("Idle -> [1] Discard", (1, 13), "it has no input 1"),
        ("Idle -> n :: Null -> Discard; n -> Discard", (1, 33), "a Tee makes copies"),
        ("Idle -> Strip(many) -> Discard", (1, 9), "LENGTH: expected a whole number"),
        ("Idle -> Queue(CAPACTY 5) -> Discard", (1, 9), "did you mean 'CAPACITY'"),
        ("Idle -> Classifier(12/08, -) -> Discard", (1, 9), "2 patterns, but 1 connected"),
        ("Idle -> IPFilter(allow tpc) -> Discard", (1, 9), "pattern 1 .*did you mean 'tcp'"),
        ("require(library other.click)", (1, 1), "libraries are not supported"),
        ("elementclass C { $a | }; C", (1, 26), "C is used as \\(\\) .*defined as \\(\\$a\\)"),
        ("x, y :: Idle; x [0,1] => [0,1,2] y", (1, 23), "joins 2 outputs to 3 inputs"),
        ("InfiniteSource -> DecIPTTL -> Discard", (1, 19), "needs an IP header"),
        ("FromDevice(a) -> s :: Strip(1) -> s", (1, 18), "does a loop add or strip"),
        ("Idle -> Queue -> p :: PrioSched -> Shaper(1) -> Idle; Idle -> [1] p", (1, 18), "order"),
        pytest.param("{" * 99, None, "nested more than 32 deep", id="deep"),
        pytest.param(BOMB + "C25", None, "more elements than 4096", id="many"),
        pytest.param(GROWING + "C9(x)", None, "16777216", id="long"),
    ],
)
def test_errors_name_line_column_and_cause(text, place, cause):
    with pytest.raises(ClickError, match=cause) as raised:
        running.module_of(text)
    assert place in (None, (raised.value.where.line, raised.value.where.column))


@pytest.mark.parametrize(
    ("reader", "text", "value"),
    [
        (a.integer(), "0x10", 16),
        (a.integer(), "010", 8),
        (a.time, "1.5ms", 1_500_000),
        (a.time, "2 min", 120 * a.SECOND),
        (a.bandwidth, "8Mbps", 10**6),
        (a.bandwidth, "131072B/s", 131072),
        (a.boolean, "yes", True),
        (a.data, "\"a\\n\"\\<41 /* b */ 42>'\\n'", b"a\nAB\\n"),
        (a.ethernet, "0:1:2:a:b:c", bytes([0, 1, 2, 10, 11, 12])),
        (lambda text: str(a.prefix(text)), "18.26.4.9/255.255.0.0", "18.26.0.0/16"),
        (a.split, 'a "b,c" /* , */, d // ,\n e,', ['a "b,c"', "d  \n e"]),
    ],
)
def test_arguments(reader, text, value):
    assert reader(text) == value


def test_damaged_configurations_raise_only_pm_errors():
    draw, refused = random.Random(3), 0
    pieces = [*'(){}[],;|$"-/0 #', "->", "=>", "::", "99999999999", "input", "", "\u00b2"]
    for _ in range(150):
        text = configuration(draw, 3)
        for _ in range(draw.randint(1, 2)):
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(pieces) + text[at + draw.randrange(4) :]
        try:
            running.module_of(text)
        except PmError:
            refused += 1
    assert refused > 100
