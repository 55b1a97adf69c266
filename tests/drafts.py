"""A spool with no index around it, for the parts that only write drafts."""

import time

from pipeline.index.files import SpoolFiles
from pipeline.index.room import Room
from pipeline.index.spool import Spool


def files_in(folder):
    return SpoolFiles(folder, Spool(folder, sync=False), Room(folder), time.monotonic)
