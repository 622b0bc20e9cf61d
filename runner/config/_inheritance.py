"""Gives each section the keys of its ancestors and of `[DEFAULT]`."""

from runner.config._report import Report, brief
from runner.config._syntax import DEFAULT, SPECIAL_SECTIONS, Block
from runner.config._variables import Scope
from runner.config.document import Entry, Section
from runner.config.limits import MAX_INHERITANCE_DEPTH


def resolve_sections(blocks: dict[str, Block], scope: Scope, report: Report) -> dict[str, Section]:
    """The ordinary sections, each with all of its values."""
    parents = _parents(blocks, report)
    sections = {}
    for name, block in blocks.items():
        if name in SPECIAL_SECTIONS:
            continue
        lineage = [block]
        while lineage[-1].name in parents:
            lineage.append(blocks[parents[lineage[-1].name]])
        if DEFAULT in blocks:
            lineage.append(blocks[DEFAULT])
        sections[name] = _section(lineage, parents.get(name), scope, report)
    return sections


def _section(lineage: list[Block], parent: str | None, scope: Scope, report: Report) -> Section:
    own = lineage[0]
    damaged = any(block.damaged for block in lineage)
    section = Section(own.name, own.location, {}, parent, damaged, own.from_override)
    taken = set()
    for block in lineage:
        for key, assignment in block.assignments.items():
            found = scope.expand(assignment)
            if block is not own and not report.may_copy(found.size, own.location):
                section.damaged = True
                return section
            if key not in taken:
                taken.add(key)
                section.entries[assignment.key] = Entry(
                    assignment.key,
                    found.value,
                    assignment.location,
                    found.place,
                    inherited_default=block.name == DEFAULT,
                    from_override=assignment.from_override,
                    uses_time=found.uses_time,
                    outside_values=found.outside_values,
                    bare=found.bare,
                )
    return section


def _parents(blocks: dict[str, Block], report: Report) -> dict[str, str]:
    """Each child's parent, without the links that lead nowhere, in a circle or too far."""
    parents = {}
    for name, block in blocks.items():
        if block.parent in (None, DEFAULT):
            continue
        if special := next((n for n in (name, block.parent) if n in SPECIAL_SECTIONS), None):
            report.error(f"[{special}] takes no part in inheritance", block.parent_location)
        elif block.parent in blocks:
            parents[name] = block.parent
            continue
        elif not report.incomplete:
            message = f"there is no section [{brief(str(block.parent))}] to inherit from"
            others = (other for other in blocks if other != name)
            report.error(message, block.parent_location, report.nearest(str(block.parent), others))
        block.damaged = report.damaged = True

    for name in list(parents):
        path = [name]
        while path[-1] in parents and len(path) <= MAX_INHERITANCE_DEPTH + 1:
            path.append(parents[path[-1]])
            if path[-1] == name:
                break
        if len(path) > 1 and path[-1] == name:
            message = f"inheritance forms a cycle: {' → '.join(map(brief, path))}"
        elif len(path) > MAX_INHERITANCE_DEPTH + 1 and len(set(path)) == len(path):
            message = f"inheritance is more than {MAX_INHERITANCE_DEPTH} levels deep"
        else:
            continue  # A cycle further up is cut at one of its own members.
        report.error(message, blocks[name].parent_location)
        blocks[name].damaged = report.damaged = True
        del parents[name]
    return parents
