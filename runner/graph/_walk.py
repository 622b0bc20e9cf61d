"""What a set of nodes depends on."""

from collections.abc import Callable, Iterable, Iterator

from runner.feeding import Field
from runner.graph._part import Fetch, Node, Part


def inputs_of(node: Node) -> Iterator[Node]:
    for edge in node.edges.values() if isinstance(node, Part | Fetch) else ():
        if isinstance(edge, list | tuple):
            yield from edge
        elif edge is not None:
            yield edge  # type: ignore[misc]


def in_order(
    nodes: Iterable[Node], before: Callable[[Node], Iterator[Node]] = inputs_of
) -> list[Node]:
    """The nodes and all that they depend on, each once and after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(nodes))]
    while stack:
        following = next(stack[-1][1], None)
        if following is None:
            if (node := stack.pop()[0]) is not None:
                order.append(node)
        elif following not in seen:
            seen.add(following)
            stack.append((following, before(following)))
    return order


def fields_of(nodes: Iterable[Node]) -> list[Field]:
    """The data that computing these nodes reads."""
    return [node for node in in_order(nodes) if isinstance(node, Field)]


def readers_of(nodes: Iterable[Node], targets: bool = True) -> dict[Field, Part | None]:
    """Each field that these nodes need, with the first part that reads it.

    A field that is an edge of a part is an input. One that only fetches read is a target.
    """
    readers: dict[Field, Part | None] = {}
    for node in in_order(nodes):
        for source in inputs_of(node) if targets or isinstance(node, Part) else ():
            if isinstance(source, Field) and readers.get(source) is None:
                readers[source] = owner_of(node)
    return readers


def parts_of(nodes: Iterable[Node]) -> list[Part]:
    """The parts whose parameters these nodes may use, linked ones included."""
    return [node for node in in_order(nodes, _inputs_and_links) if isinstance(node, Part)]


def owner_of(node: Node) -> Part | None:
    return node.owner if isinstance(node, Fetch) else node if isinstance(node, Part) else None


def _inputs_and_links(node: Node) -> Iterator[Node]:
    yield from inputs_of(node)
    if isinstance(node, Fetch) and node.owner is not None:
        yield node.owner
    if isinstance(node, Part):
        links = (value for key, value in vars(node).items() if key != "built_by")
        yield from (link for link in links if isinstance(link, Part))
