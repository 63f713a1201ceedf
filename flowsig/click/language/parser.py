"""The grammar of a configuration.

statement = ";" | "elementclass" NAME class | "define" "(" ... ")" | "require" "(" ... ")"
          | [ends] {("->" | "=>") [ends]}
ends      = end {"," end}
end       = [ports] (NAME | [NAME "::"] class ["(" arguments ")"] | "(" {statement} ")") [ports]
class     = NAME | "{" body {"||" body} ["||" "..."] "}"
body      = [parameter {"," parameter} "|"] {statement}
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from flowsig.click.language.scanner import ClickError, Scanner, Where, is_name
from flowsig.click.language.tree import (
    INPUT,
    OUTPUT,
    REST,
    Body,
    Class,
    Declaration,
    Edge,
    Parameter,
    Port,
)
from flowsig.pm import arguments as a
from flowsig.text import comma_hint, quoted, suggestion

MAX_DEPTH = 32
MAX_PORT = 2**16 - 1

_ARROWS = ("->", "=>")
_STATEMENTS = ("elementclass", "define", "require")
_FIRST_PARAMETER = re.compile(r"\$|[A-Z_][A-Z0-9_]*\s*\$")
_FEATURES = ("compact_config", "ip6", "userlevel", "linuxmodule")


@dataclass
class _Ports:
    numbers: list[int]
    is_open: bool
    """The list is empty or ends in a comma, so it goes on as far as the other side needs."""


@dataclass
class _End:
    where: Where
    name: str
    exit: str
    """The name by which packets leave. Only a group, with two junctions, has another `name`."""
    inputs: _Ports | None = None
    outputs: _Ports | None = None
    widths: tuple[int, int] = (1, 1)
    """How many inputs and outputs a group has. `=>` joins them all."""
    is_bare: bool = False
    is_declared: bool = False


def parse(text: str, built_in: Collection[str]) -> Body:
    parser, body = _Parser(text, built_in), Body(None)
    parser.body(body, 0)
    if parser.scanner.word:
        raise parser.scanner.unexpected("an element")
    return body


class _Parser:
    def __init__(self, text: str, built_in: Collection[str]) -> None:
        self.scanner = Scanner(text)
        self._text, self._built_in = text, built_in
        self._by_upper_case = {each.upper(): each for each in built_in}
        self._is_declared: dict[str, bool] = {}
        self._body = Body(None)
        self._junctions: dict[str, str] = {}

    def body(self, body: Body, depth: int) -> None:
        outer = self._body, self._junctions
        self._body = body
        self._junctions = {INPUT: INPUT, OUTPUT: OUTPUT} if body.outer else {}
        self._statements(depth)
        for name, where in body.mentioned.items():
            if name not in body.elements:
                hint = suggestion(name, [*body.elements, *body.classes, *self._built_in])
                cause = "is neither a declared element nor a supported class"
                raise ClickError(where, f"{quoted(name)} {cause}{hint}")
        self._body, self._junctions = outer

    def _statements(self, depth: int) -> None:
        scanner = self.scanner
        if depth > MAX_DEPTH:
            raise ClickError(scanner.where, f"this is nested more than {MAX_DEPTH} deep")
        while scanner.word not in ("", "}", "||", ")"):
            where = scanner.where
            if scanner.accept("elementclass"):
                name = scanner.name("the name of the class")
                self._body.classes[name] = self._class(depth, name)[1]
            elif scanner.accept("define"):
                self._define(self._text[scanner.configuration()], where)
            elif scanner.accept("require"):
                for each in a.split(self._text[scanner.configuration()]):
                    if each and each.split()[-1] not in _FEATURES:
                        cause = "packages and libraries are not supported"
                        raise ClickError(where, f"{cause}: it requires {quoted(each)}")
            elif not scanner.accept(";"):
                self._connection(depth)

    def _define(self, text: str, where: Where) -> None:
        for each in filter(None, a.split(text)):
            found = re.fullmatch(r"\$(\w+)(?:\s+(.*))?", each, re.S | re.A)
            if found is None:
                raise ClickError(
                    where, f"expected '$NAME VALUE', not {quoted(each)}{comma_hint(text)}"
                )
            if found[1] in self._body.defined:
                raise ClickError(where, f"${found[1]} is defined twice")
            self._body.defined[found[1]] = found[2] or ""

    def _class(self, depth: int, overloaded: str = "") -> tuple[str, Class]:
        scanner = self.scanner
        if not scanner.accept("{"):
            name = self._usual_case(scanner.name("an element class"))
            return name, self._named_class(name)
        bodies: list[Body | str] = []
        while not bodies or scanner.accept("||"):
            if overloaded and scanner.accept("..."):
                bodies += self._named_class(overloaded)
                break
            bodies.append(body := Body(self._body, self._parameters()))
            self.body(body, depth + 1)
        scanner.expect("}")
        return "", tuple(bodies)

    def _usual_case(self, name: str) -> str:
        """Accepts a built-in class in upper case, unless the configuration declares that name."""
        usual = self._by_upper_case.get(name, name)
        if usual == name or self._body.find_class(name):
            return name
        if name not in self._is_declared:
            declaration = rf"(?<!::)(?<!::\s)\b{name}\s*(?:,[\w\s,@/]{{0,1000}})?::"
            self._is_declared[name] = bool(re.search(declaration, self._text))
        return name if self._is_declared[name] else usual

    def _named_class(self, name: str) -> Class:
        return self._body.find_class(name) or (name,)

    def _parameters(self) -> list[Parameter]:
        scanner = self.scanner
        found: list[Parameter] = []
        if not _FIRST_PARAMETER.match(self._text, scanner.where.offset):
            scanner.accept("|")
            return found
        while not found or scanner.accept(","):
            where, keyword = scanner.where, scanner.take() if is_name(scanner.word) else ""
            if len(scanner.word) < 2 or scanner.word[0] != "$":
                raise scanner.unexpected("a parameter such as $name")
            name, default = scanner.take()[1:], None
            if scanner.accept("="):
                start = scanner.where.offset
                while scanner.word not in (",", "|", ""):
                    scanner.take()
                default = self._text[start : scanner.where.offset].strip()
            if any(each.name == name for each in found):
                raise ClickError(where, f"there are two parameters ${name}")
            if found and (found[-1].keyword == REST or (found[-1].keyword and not keyword)):
                raise ClickError(where, f"positional parameters come first, and {REST} last")
            found.append(Parameter(keyword, name, default))
        scanner.expect("|")
        return found

    def _connection(self, depth: int) -> None:
        scanner = self.scanner
        left = self._ends(depth, INPUT)
        if scanner.word not in _ARROWS:
            self._declare_together(left)
        while scanner.word in _ARROWS:
            where, arrow = scanner.where, scanner.take()
            right = self._ends(depth, OUTPUT)
            self._connect(left, right, arrow, where)
            left = right
        if ports := next((each for each in left if each.outputs), None):
            raise ClickError(ports.where, "its output port leads nowhere: '->' is missing")

    def _declare_together(self, ends: list[_End]) -> None:
        """`a, b :: Counter` declares both."""
        declaration = None
        for end in reversed(ends):
            if end.is_declared:
                declaration = self._body.elements[end.name]
            elif end.is_bare and declaration:
                self._declare(end.name, declaration._replace(where=end.where))

    def _ends(self, depth: int, implied: str) -> list[_End]:
        ends = [self._end(depth, implied)]
        while self.scanner.accept(","):
            ends.append(self._end(depth, implied))
        return ends

    def _end(self, depth: int, implied: str) -> _End:
        scanner = self.scanner
        where, inputs = scanner.where, self._ports()
        word = scanner.word
        if word in ("{", "(") or (is_name(word) and word not in _STATEMENTS):
            end = self._group(depth) if word == "(" else self._element(depth)
            end.inputs, end.outputs = inputs, self._ports()
            return end
        if implied not in self._junctions or (implied == INPUT and word not in (*_ARROWS, ",")):
            raise scanner.unexpected("an element")
        name = self._junctions[implied]
        return _End(where, name, name, *((None, inputs) if implied == INPUT else (inputs, None)))

    def _group(self, depth: int) -> _End:
        scanner, outer, first = self.scanner, self._junctions, len(self._body.edges)
        end = _End(scanner.where, f"({scanner.where.offset}", f"{scanner.where.offset})")
        scanner.expect("(")
        self._junctions = {INPUT: end.name, OUTPUT: end.exit}
        self._statements(depth + 1)
        self._junctions = outer
        scanner.expect(")")
        edges = self._body.edges[first:]
        inputs = [each.source.number for each in edges if each.source.element == end.name]
        outputs = [each.target.number for each in edges if each.target.element == end.exit]
        end.widths = max(inputs, default=0) + 1, max(outputs, default=0) + 1
        return end

    def _element(self, depth: int) -> _End:
        scanner, body = self.scanner, self._body
        where, name = scanner.where, ""
        class_name, kind = self._class(depth)
        is_class = class_name in self._built_in or body.find_class(class_name) is not None
        if class_name and scanner.accept("::"):
            name = class_name
            if is_class or name in self._junctions:
                raise ClickError(where, f"{quoted(name)} is taken: no element can have that name")
            class_name, kind = self._class(depth)
        elif class_name in self._junctions:
            return _End(where, self._junctions[class_name], self._junctions[class_name])
        elif class_name and not is_class and (scanner.word != "(" or class_name in body.elements):
            body.mentioned.setdefault(class_name, where)
            return _End(where, class_name, class_name, is_bare=True)
        arguments = scanner.configuration() if scanner.word == "(" else None
        given, number = bool(name), len(body.elements)
        while not name or (not given and name in body.elements):
            number += 1
            name = f"{class_name}@{number}"
        self._declare(name, Declaration(class_name, kind, arguments, where))
        return _End(where, name, name, is_declared=given)

    def _declare(self, name: str, declaration: Declaration) -> None:
        first = self._body.elements.setdefault(name, declaration)
        if first is not declaration:
            cause = f"{quoted(name)} is already declared, in line {first.where.line}"
            raise ClickError(declaration.where, cause)

    def _ports(self) -> _Ports | None:
        scanner = self.scanner
        if not scanner.accept("["):
            return None
        ports = _Ports([], is_open=True)
        while ports.is_open and scanner.word != "]":
            first = self._port_number()
            last = self._port_number() if scanner.accept("-") else first
            ports.numbers += range(first, last + 1)
            if len(ports.numbers) > MAX_PORT:
                raise ClickError(scanner.where, f"a list has at most {MAX_PORT} ports")
            ports.is_open = scanner.accept(",")
        scanner.expect("]")
        return ports

    def _port_number(self) -> int:
        word = self.scanner.word
        if not re.fullmatch("[0-9]{1,5}", word) or int(word) > MAX_PORT:
            raise self.scanner.unexpected(f"a port number up to {MAX_PORT}")
        return int(self.scanner.take())

    def _connect(self, left: list[_End], right: list[_End], arrow: str, where: Where) -> None:
        sides = [
            [(each.exit, each.outputs or _all(each.widths[1], arrow)) for each in left],
            [(each.name, each.inputs or _all(each.widths[0], arrow)) for each in right],
        ]
        for side, junction in zip(sides, (OUTPUT, INPUT), strict=True):
            if any(name == junction and self._body.outer for name, _ in side):
                way = "from" if junction == OUTPUT else "to"
                raise ClickError(where, f"nothing can lead {way} '{junction}'")
            if arrow == "=>" and len(side) == 1 and side[0][1] is None:
                side[0] = side[0][0], _Ports([], is_open=True)
        counts = [len(_listed(side, 0)) for side in sides]
        sources, targets = (_listed(side, max(counts)) for side in sides)
        if arrow == "->" and len(sources) > 1 and len(targets) > 1:
            raise ClickError(where, "'->' joins many to one or one to many; '=>' joins pairs")
        if arrow == "->":
            pairs = [(source, target) for source in sources for target in targets]
        elif len(sources) == len(targets):
            pairs = list(zip(sources, targets, strict=True))
        else:
            raise ClickError(where, f"'=>' joins {len(sources)} outputs to {len(targets)} inputs")
        self._body.edges += (Edge(*pair, where) for pair in pairs)


def _all(count: int, arrow: str) -> _Ports | None:
    return _Ports(list(range(count)), is_open=False) if count > 1 and arrow == "=>" else None


def _listed(side: list[tuple[str, _Ports | None]], wanted: int) -> list[Port]:
    """Lists the ports. The first open list grows until there are as many as wanted."""
    numbers = [list(ports.numbers or [0]) if ports else [0] for _, ports in side]
    for (_, ports), listed in zip(side, numbers, strict=True):
        if ports and ports.is_open:
            listed += range(listed[-1] + 1, listed[-1] + 1 + wanted - sum(map(len, numbers)))
    return [Port(name, at) for (name, _), each in zip(side, numbers, strict=True) for at in each]
