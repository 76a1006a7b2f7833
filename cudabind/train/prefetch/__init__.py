"""Brings a source's batches to a device, ahead of the stream that uses them."""

from cudabind.train.prefetch.prefetcher import Prefetcher
from cudabind.train.prefetch.statistics import PrefetchStats

__all__ = ["PrefetchStats", "Prefetcher"]
