"""Has the kernel refuse every write outside a few folders, for this process and all that it starts."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence

from depinplace.runtime.sandbox import libc

# These calls have the same numbers on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b111111111 << 4  # files, folders, links, sockets, pipes and devices
_MOVE_BETWEEN_FOLDERS = 1 << 13  # since version 2. Before it, every such move is refused.
_TRUNCATE = 1 << 14  # since version 3


def allow_writes_only_in(folders: Sequence[str]) -> None:
    rights = _write_rights()
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(libc.SET_NO_NEW_PRIVILEGES, 1)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _write_rights() -> int:
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version >= 2:
        rights |= _MOVE_BETWEEN_FOLDERS
    if version >= 3:
        rights |= _TRUNCATE
    return rights
