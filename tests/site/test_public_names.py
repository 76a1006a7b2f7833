"""The public names against the released ones. This needs the repository's history."""

import builtins

import griffe
import pytest

from support.running import ROOT

RELEASED = "22f7cbe"
# Each break that is meant, with words of its step under "Upgrading" in the changelog.
DELIBERATE = {"Solver.__init__: Parameter default was changed": "Test `solver.graphs` with `is True`"}
# What griffe takes for a break. This was an alias of a method, and is a method.
HARMLESS = {"Progress.on_close: Public object points to a different kind of object"}
# Users receive these, and do not construct them.
RECEIVED = {
    *("Buffer", "Event", "Graph", "Memory", "Stream", "WorkspaceStats"),
    *("Fitted", "Optimizer", "PrefetchStats", "RankState", "Replica", "Snapshot", "StepResult", "Worker"),
}


def exports(module):
    """Only what `__all__` has is public, where griffe would take every module without an underscore."""
    for name, member in module.members.items():
        member.public = name in module.exports or member.path in ("cudabind.train", "cudabind.torch")
        if member.public and member.is_module:
            yield from exports(member)
        elif member.public:
            yield member


def ancestors(cls, public):
    names = {str(base) for each in (cls, *cls.mro()) for base in each.bases}
    return names & {*public, *dir(builtins)}


def breaks(old, new):
    public, found = {each.name: each for each in exports(old)}, set()
    for each in griffe.find_breaking_changes(old, new):
        name, owner = each.obj.name, each.obj.parent
        if each.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:  # or a private base has only moved
            matters = name in public and ancestors(public[name], public) - ancestors(each.obj, public)
        else:
            matters = name not in ("__slots__", "__repr__") and not (
                name == "__init__" and owner.name in RECEIVED
            )
        if matters:
            found.add(f"{owner.name}." * owner.is_class + f"{name}: {each.kind.value}")
    return found - HARMLESS


@pytest.fixture
def released():
    return griffe.load_git("cudabind", ref=RELEASED, repo=ROOT, allow_inspection=False)


@pytest.fixture
def current():
    return griffe.load("cudabind", search_paths=[ROOT], allow_inspection=False)


def test_each_break_is_deliberate_and_has_its_upgrade_step(released, current):
    assert breaks(released, current) == DELIBERATE.keys()
    upgrading = (ROOT / "CHANGELOG.md").read_text("utf-8").partition("### Upgrading")[2]
    assert [step for step in DELIBERATE.values() if step not in upgrading] == []


def test_breaks_are_noticed_in_the_engines_stub_too(released, current):
    del current["_engine.Stream"].members["fill"], current["train"].members["fit"]
    current["Device.event"].parameters["timing"].default = "True"
    current["errors.Timeout"].bases.pop()
    assert breaks(released, current) - DELIBERATE.keys() == {
        "Stream.fill: Public object was removed",
        "fit: Public object was removed",
        "Device.event: Parameter default was changed",
        "Timeout: Base class was removed",
    }


def is_described(member, cls):
    """By its own docstring, by the one that it overrides, or in a list in the class's."""
    family = [cls, *cls.mro()]
    if any(each.members[member].has_docstring for each in family if member in each.members):
        return True
    sections = [
        it for each in family if each.docstring for it in each.docstring.parse("google", warnings=False)
    ]
    return any(
        member == it.name
        for each in sections
        if isinstance(each.value, list)
        for it in each.value
        if hasattr(it, "name")
    )


def test_every_public_name_is_described(current):
    named = [each for each in exports(current) if not each.is_attribute]
    bare = [each.path for each in named if not each.has_docstring]
    for cls in (each for each in named if each.is_class):
        bare += [
            f"{cls.path}.{name}"
            for name in cls.all_members
            if not (name.startswith("_") or is_described(name, cls))
        ]
    assert not bare, "\n".join(bare)
