"""Checks compiled code before the driver sees it, since the driver trusts an image's own lengths."""

import codecs
import struct

_FATBIN = struct.pack("<I", 0xBA55ED50)
_NO_BITS = 8  # a section's type
_CUDA = 190  # an ELF file's machine


def checked_image(image: bytes) -> bytes:
    """A cubin, a fatbin or PTX, as the driver takes it."""
    if not image.startswith((b"\x7fELF", _FATBIN)):
        text = image.removeprefix(codecs.BOM_UTF8).rstrip(b"\0")
        if b".version" not in text or b"\0" in text:
            raise ValueError("the image is not a cubin, a fatbin or PTX. Kernel(source) takes CUDA C++.")
        return text + b"\0"
    try:
        end = _end_of_fatbin(image) if image.startswith(_FATBIN) else _end_of_cubin(image)
    except (struct.error, OverflowError):
        end = len(image) + 1
    if end > len(image):
        raise ValueError(f"the image is truncated: its headers name more than its {len(image):,} bytes")
    return image


def _end_of_fatbin(image: bytes) -> int:
    return sum(struct.unpack_from("<6xHQ", image))


def _end_of_cubin(image: bytes) -> int:
    machine, segments, sections, *counts = struct.unpack_from("<18xH12xQQ6xHHHH", image)
    segment_bytes, segment_count, section_bytes, section_count = counts
    if machine != _CUDA:
        raise ValueError("the image is a program or library for a CPU: extract its cubin with cuobjdump")
    ends = [segments + segment_bytes * segment_count, sections + section_bytes * section_count]
    for number in range(section_count):
        kind, start, size = struct.unpack_from("<4xI16xQQ", image, sections + number * section_bytes)
        if kind < _NO_BITS:  # those that hold code and symbols. NVIDIA's own types may take no room.
            ends.append(start + size)
    return int(max(ends))
