"""What all rewriters share: their inputs' specifications, and a packet's path through them."""

import zlib
from ipaddress import IPv4Address

from flowsig.click.context import ElementContext
from flowsig.click.element import Element, annotation
from flowsig.click.elements.rewriter.mappings import FLOW, MAPPING, WORK, Mappings
from flowsig.click.elements.rewriter.patterns import Pattern, Recipe, read_pattern
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Operand, Place, Value
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Tables
from flowsig.pm.pacing import at_least
from flowsig.pm.spreading import ODD_MIXER
from flowsig.text import quoted, suggestion

DEFAULT_CAPACITY = 32768
FOR_EVER = 2**62
_PASS = ("pass", "passthrough", "nochange")
_DROP = ("drop", "discard")
SPECIFICATIONS = ("pattern", "keep", *_PASS, *_DROP)


class IPRewriterPatterns(Element):
    """Gives names to the patterns of rewriters, which then share them."""

    ports = "0/0"
    takes_rest = True
    rank = 0

    def configure(self, args: a.Arguments) -> None:
        lines = map(a.words, args.rest)
        self.patterns = {name: read_pattern(self, words) for name, *words in lines}


class RoundRobinIPMapper(Element):
    """Gives new flows its patterns in turn. A rewriter's input names it."""

    ports = "0/0"
    takes_rest = True

    def configure(self, args: a.Arguments) -> None:
        if not 1 <= len(args.rest) <= 64:
            raise PmError("it takes 1 to 64 patterns")
        self.lines = args.rest

    def turn(self, ctx: ElementContext, flow: Place) -> Value:
        """Returns the number of the line that a new flow gets."""
        return ctx.next_number(self.index) % len(self.lines)


class SourceIPHashMapper(RoundRobinIPMapper):
    """Gives all flows of a source the same pattern, by a consistent hash. Each ends in an id."""

    def configure(self, args: a.Arguments) -> None:
        first, *servers = [a.words(each) for each in args.rest] or [[]]
        if len(first) != 2 or not 1 <= len(servers) <= 64:
            raise PmError("it takes 'NODES SEED', and then 1 to 64 patterns")
        number = a.integer(-(2**31), 2**32)
        seed = [*map(number, first)][1]
        self.lines = [" ".join(each[:-1]) for each in servers]
        self._salts = [zlib.crc32(b"%d %d" % (seed, number(each[-1]))) for each in servers]

    def turn(self, ctx: ElementContext, flow: Place) -> Value:
        # The highest hash wins, so only a server's own sources move when it comes or goes.
        b = ctx.b
        best = b.variable(U64, 0)
        for line, salt in enumerate(self._salts):
            with b.block():
                mixed = b.variable(U64, (flow.source << 32 | salt) * ODD_MIXER)
                b.set(mixed, (mixed >> 32 ^ mixed) * ODD_MIXER >> 8 << 8 | line)
                at_least(b, best, mixed)
        return best & 0xFF


class Rewriter(Element, abstract=True):
    """The base of the rewriters. A subclass says how to read a flow, and how to apply a mapping."""

    ports = "1-/1-"
    keywords = "MAPPING_CAPACITY CAPACITY TIMEOUT GUARANTEE REAP_INTERVAL DST_ANNO REPLY_ANNO"
    takes_rest = True
    counted = ("mapping_failures",)
    rank = 2
    is_echo = False
    default_timeout = 300 * a.SECOND

    def configure(self, args: a.Arguments) -> None:
        self.timeout = args.get("TIMEOUT", a.time, self.default_timeout)
        self.annotates = args.get("DST_ANNO", a.boolean, True)
        self.kept_at = args.get("REPLY_ANNO", annotation(1), None)
        self.guarantee = args.get("GUARANTEE", a.time, 5 * a.SECOND)
        self._reaping = args.get("REAP_INTERVAL", a.time, 900 * a.SECOND) or FOR_EVER
        self._table_owner, self._capacity = self, DEFAULT_CAPACITY
        for name in ("CAPACITY", "MAPPING_CAPACITY"):
            if args.get(name, str, "0")[:1].isdigit():
                self._capacity = args.get(name, a.integer(1, 2**22), self._capacity)
            else:
                self._table_owner = args.need(name, self.other(Rewriter, "a rewriter"))
        self.recipes: list[Recipe] = []
        self.choices: list[range] = []
        """For each input, the recipes that it uses in turn."""
        self._passes: list[int] = []
        self._mappers: dict[int, RoundRobinIPMapper] = {}
        for each in args.rest:
            try:
                self.specify(a.words(each))
            except PmError as error:
                raise PmError(f"{quoted(each)}: {error}") from None
        if len(args.rest) != self.inputs:
            raise PmError(f"it has {self.inputs} inputs, but {len(args.rest)} specifications")
        self.rewrites = tuple(each.pattern.rewrite for each in self.recipes)

    def link(self) -> None:
        owner = self._table_owner
        if owner._table_owner is not owner:
            raise PmError(f"{owner.name} has no MAPPING_CAPACITY of its own to share")
        # By these the flows outlast a change to the rest of the configuration.
        name = f"{owner.name} {owner.node.kind} {owner.node.config}".encode(errors="replace")
        sharing = [each for each in self.router.elements.values() if isinstance(each, Rewriter)]
        self.owner = [each for each in sharing if each._table_owner is owner].index(self)
        digest = f"{zlib.crc32(name):08x}"
        self.mappings = Mappings(digest, owner._capacity, self._reaping, self.is_echo)
        if owner is self:
            self.persistent_tables = (self.mappings.table, self.mappings.slots)

    def specify(self, words: list[str]) -> None:
        (kind, *rest), first = words, len(self.recipes)
        self._passes.append(self.output_number(" ".join(rest) or "0") if kind in _PASS else -1)
        if kind == "pattern":
            self.recipes.append(self._recipe(rest))
        elif kind == "keep" and len(rest) == 2:
            self.recipes.append(Recipe(Pattern(), *map(self.output_number, rest)))
        elif kind not in SPECIFICATIONS and not rest:
            mapper = self.other(RoundRobinIPMapper, "a mapper")(kind)
            self._mappers[len(self.choices)] = mapper
            self.recipes += (self._recipe(a.words(each), of_mapper=True) for each in mapper.lines)
        elif kind not in _PASS and (rest or kind not in _DROP):
            hint = suggestion(kind, self.keywords.split())
            raise PmError(
                f"expected 'pattern ... OUT REPLY', 'keep OUT REPLY', 'pass' or 'drop'{hint}"
            )
        self.choices.append(range(first, len(self.recipes)))

    def _recipe(self, words: list[str], of_mapper: bool = False) -> Recipe:
        if len(words) < 3:
            raise PmError("a pattern is followed by two outputs: the flow's, and its replies'")
        # Click lets a mapper name a reply output that is not there. Replies are then dropped.
        reply = a.integer(0, 255) if of_mapper else self.output_number
        outputs = self.output_number(words[-2]), reply(words[-1])
        if len(words) > 3:
            return Recipe(read_pattern(self, words[:-2]), *outputs)
        for each in self.router.elements.values():
            if isinstance(each, IPRewriterPatterns) and words[0] in each.patterns:
                return Recipe(each.patterns[words[0]], *outputs)
        raise PmError(f"no IPRewriterPatterns has a pattern {quoted(words[0])}")

    def read_flow(self, ctx: ElementContext, flow: Place, unfit: Label) -> None:
        raise NotImplementedError

    def lifetime(self, ctx: ElementContext, row: Place, partner: Place) -> tuple[Operand, Operand]:
        """Returns the flow's time-out and guarantee. It may record in the row what it has seen."""
        return self.timeout, self.guarantee

    def outlives(self, ctx: ElementContext, flow: Place) -> Operand:
        """Returns a time. A new flow may evict only a flow that expires within it."""
        return FOR_EVER if self.guarantee else self.timeout

    def apply(self, ctx: ElementContext, work: Place) -> None:
        raise NotImplementedError

    def other_flow(self, ctx: ElementContext, flow: Place) -> Place | None:
        """Returns a second key under which the packet may be known, if there is one."""
        return None

    def push(self, ctx: ElementContext, port: int) -> None:
        work = ctx.pm.scratch.view(WORK)
        ctx.b.clear(work.flow)
        ctx.b.set(work.flow.owner, self.owner)
        self.read_flow(ctx, work.flow, ctx.output(self._passes[port], "unresolved"))
        ctx.b.set(work.input, port)
        ctx.b.go(ctx.step(self._find))

    def make(self, ctx: ElementContext, recipe: int, failed: Label) -> None:
        kept = None if self.kept_at is None else ctx.annotation(self.kept_at)
        outlives = self.outlives(ctx, ctx.pm.scratch.view(WORK).flow)
        self.mappings.make(ctx, self.recipes[recipe], kept, outlives, failed)

    def _follow(self, ctx: ElementContext, flow: Place) -> None:
        b, work, now = ctx.b, ctx.pm.scratch.view(WORK), ctx.pm.now()
        with self.mappings.found(b, flow, now) as (row, partner):
            timeout, guarantee = self.lifetime(ctx, row, partner)
            b.fill(row, expires=now + timeout, guaranteed=now + guarantee)
            at_least(b, row.expires, row.guaranteed)
            b.fill(partner, expires=row.expires, guaranteed=row.guaranteed)
            b.fill(work, mapping=row, back=partner.shift)
            b.go(ctx.step(self._rewrite))

    def _find(self, ctx: ElementContext) -> None:
        b, work = ctx.b, ctx.pm.scratch.view(WORK)
        self._follow(ctx, work.flow)
        if (other := self.other_flow(ctx, work.flow)) is not None:
            self._follow(ctx, other)
        for port, choices in enumerate(self.choices):
            with b.when(work.input == port):
                passed = ctx.output(self._passes[port], "unresolved")
                b.go(passed, work.flow.direction != 0)
                if len(choices) > 1:
                    turn = b.variable(U64, self._mappers[port].turn(ctx, work.flow))
                    for at, each in enumerate(choices[1:], 1):
                        b.go(ctx.step(self._add, each), turn == at)
                b.go(ctx.step(self._add, choices[0]) if choices else passed)
        ctx.send(-1)

    def _add(self, ctx: ElementContext, recipe: int) -> None:
        self.make(ctx, recipe, ctx.step(self._fail))
        ctx.b.go(ctx.step(self._follow_new))

    def _follow_new(self, ctx: ElementContext) -> None:
        self._follow(ctx, ctx.pm.scratch.view(WORK).flow)
        ctx.b.go(ctx.step(self._fail))

    def _fail(self, ctx: ElementContext) -> None:
        ctx.count(mapping_failures=ctx.segments)
        ctx.pm.drop("unresolved")

    def _rewrite(self, ctx: ElementContext) -> None:
        b, work = ctx.b, ctx.pm.scratch.view(WORK)
        self.apply(ctx, work)
        if self.kept_at is not None:
            with b.when(work.mapping.is_reply != 0):
                b.set(ctx.annotation(self.kept_at), work.mapping.kept)
        ctx.send_by(work.mapping.output)

    def handlers(self) -> dict[str, Handler]:
        def own(tables: Tables) -> list[tuple[bytes, bytes]]:
            rows = tables.items(self.mappings.table)
            return [each for each in rows if FLOW.unpack(each[0])["owner"] == self.owner]

        def standing(tables: Tables) -> list[str]:
            now, lines = tables.now(), []
            for key, value in own(tables):
                row = MAPPING.unpack(value)
                if row["expires"] >= now - now % self._reaping and not row["is_reply"]:
                    left = max(row["expires"] - now, 0) // a.SECOND
                    flows = f"{_shown(key)} => {_shown(row['to'])}"
                    lines.append(f"{flows} [{row['output']}] exp{left}")
            return sorted(lines)

        def clear(tables: Tables, _: str) -> None:
            for key, _row in own(tables):
                tables.delete(self.mappings.table, key)

        count = Handler("how many flows it has", lambda tables: str(len(standing(tables))))
        return super().handlers() | {
            "table": Handler("the flows", lambda tables: "\n".join(standing(tables))),
            "table_size": count,
            "size": count,
            "clear": Handler("forgets all flows", act=clear),
        }


def _shown(packed: bytes) -> str:
    flow = FLOW.unpack(packed)
    ends = (
        f"{IPv4Address(flow[side])}, {int.from_bytes(flow[f'{side}_port'])}"
        for side in ("source", "destination")
    )
    return f"({', '.join(ends)})"
