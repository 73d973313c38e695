"""Puts Python's own view of the files together, for the levels at which the kernel gives none."""

from __future__ import annotations

from contextlib import ExitStack

from depinplace.protocol.run import Plan
from depinplace.protocol.sandbox import Sandbox
from depinplace.runtime.overlay import library_files
from depinplace.runtime.overlay.files import Files
from depinplace.runtime.overlay.redirects import Redirects
from depinplace.runtime.overlay.shadow import EditsOnly, Shadow
from depinplace.runtime.python import sites


def installed(plan: Plan) -> ExitStack:
    unchanged = () if plan.libraries else sites.library_folders()
    if plan.sandbox is Sandbox.NONE:
        redirects = Redirects(EditsOnly(plan.folder, plan.roots), unchanged)
        Files(redirects).install_for_reading()
        return redirects.stack
    shadow = Shadow(plan.folder, plan.roots, lists_originals=plan.sandbox is Sandbox.PYTHON)
    redirects = Redirects(shadow, unchanged)
    Files(redirects).install()
    library_files.install(redirects)
    return redirects.stack
