"""Says what raced, where, and which wait is missing."""

from cudabind._debug.races.history import Access, Track, Use
from cudabind._debug.races.sites import Site
from cudabind.errors import RaceError


def race(earlier: Access, name: str, site: Site, track: Track | None, use: Use) -> RaceError:
    """`track` is None where the host itself makes the second access."""
    first, theirs = earlier
    shared = use.shared_with(theirs)
    place = track.stream if track else "the host"
    lines = [
        f"{name} on {place} races with an earlier {first.name} on {first.track.stream}: nothing orders them, "
        f"and they share {shared:,} bytes.",
        *_call("first", first.name, first.site, theirs),
        *_call("second", name, site, use),
    ]
    if track is None:
        lines.append(
            f"Missing between the two: synchronize() on {first.track.stream}, or on an event recorded there."
        )
    else:
        lines.append(
            f"Missing between the two: {track.stream} must wait() for {first.track.stream}, "
            "or for an event recorded there."
        )
        if first.track in track.after:
            lines.append("It does wait for that stream, but for a point before the first call.")
    return RaceError("\n".join(lines))


def _call(which: str, name: str, site: Site, use: Use) -> list[str]:
    verb = "writes" if use.writes else "reads"
    lines = [f"The {which} call, {name} in thread {site.thread!r}, {verb} {use.operand}:", str(site)]
    if use.captured is not None:
        lines += [f"It does so in the graph's {use.captured.name}, captured at:", str(use.captured.site)]
    return lines
