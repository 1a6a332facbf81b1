"""Failing, or dying, at each file operation of a command in turn."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count

import pytest

RENAMES = ("rename", "replace")
OPERATIONS = (*RENAMES, "mkdir", "fsync", "unlink", "rmdir")


class Killed(BaseException):
    pass


def interrupted(change, folder, how, operations=OPERATIONS):
    """Runs `change` once for each step, from the same `folder`. Yields whether it claimed success.

    Once it is "killed", every later operation is refused too, so that nothing is cleaned up.
    """
    start = shutil.copytree(folder, folder.with_name("start"), symlinks=True)
    for step in count():
        shutil.rmtree(folder)
        shutil.copytree(start, folder, symlinks=True)
        made, has_succeeded = _run(change, step, how, operations)
        if made <= step:
            assert step and has_succeeded
            return
        yield has_succeeded


def _run(change, step, how, operations):
    made, has_succeeded = 0, False

    def unreliable(name, operation):
        def call(*arguments, **options):
            nonlocal made
            is_due = name in operations and made == step
            made += name in operations
            if how == "killed" and made > step:
                raise Killed
            if is_due:
                raise OSError(errno.EIO, "Input/output error")
            return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed, OSError):
        for name in OPERATIONS:
            patch.setattr(os, name, unreliable(name, getattr(os, name)))
        change()
        has_succeeded = True
    return made, has_succeeded
