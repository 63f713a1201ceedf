"""What `clickc graph` and `clickc elements` print."""

from flowsig.click.router import ClickRouter, classes


def graph(router: ClickRouter) -> list[str]:
    """Returns lines of DOT.

    Names hold only letters, digits, `_`, `@` and `/`, so none is escaped.
    """
    lines = ["digraph click {", "  node [shape=box];"]
    for name, each in router.elements.items():
        is_anonymous = "@" in name.rpartition("/")[2]
        label = each.node.kind if is_anonymous else f"{name}\\n{each.node.kind}"
        lines.append(f'  "{name}" [label="{label}"];')
    for source, target, _ in router.graph.edges:
        ends = (
            ("taillabel", source.number, len(router.elements[source.element].targets)),
            ("headlabel", target.number, router.elements[target.element].inputs),
        )
        labels = ", ".join(f'{name}="{port}"' for name, port, count in ends if count > 1)
        lines.append(f'  "{source.element}" -> "{target.element}" [{labels}];')
    return [*lines, "}"]


def elements() -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "summary": (kind.__doc__ or "").splitlines()[0],
            "ports": kind.ports,
            "positional": kind.positional.split(),
            "keywords": kind.keywords.split(),
            "ignored": kind.ignored.split(),
            "counts": list(kind.counted),
        }
        for name, kind in sorted(classes().items())
    ]
