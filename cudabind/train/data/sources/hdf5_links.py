"""Explains a name that is in an HDF5 file, but leads nowhere."""

import posixpath
from typing import Any

_MOST_LINKS = 16  # in a chain, as in HDF5


def require_no_broken_link(group: Any, name: str, what: str) -> None:
    """For a name that could not be opened, which h5py reports as if it were not there."""
    import h5py

    soft = None
    for _ in range(_MOST_LINKS):
        group = group.file if name.startswith("/") else group
        for step in filter(None, name.split("/")):
            if not isinstance(group, h5py.Group) or not group.id.links.exists(
                step.encode(errors="surrogateescape")
            ):
                link = None
                break
            if (member := group.get(step)) is None:
                link = group.get(step, getlink=True)
                break
            group = member
        else:
            return
        if isinstance(link, h5py.ExternalLink):
            raise KeyError(
                f"{what} is behind a broken external link: {posixpath.join(group.name, step)} points to "
                f"{link.path!r} in {link.filename}. That file is missing, is open for writing, or lacks it."
            )
        if not isinstance(link, h5py.SoftLink):
            break
        soft = name = link.path
    if soft is not None:
        raise KeyError(f"{what} is behind a broken soft link, which points to {soft!r}")
