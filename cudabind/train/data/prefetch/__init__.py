"""Brings a source's batches to a device, ahead of the stream that uses them."""

from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.data.prefetch.statistics import PrefetchStats

__all__ = ["PrefetchStats", "Prefetcher"]
