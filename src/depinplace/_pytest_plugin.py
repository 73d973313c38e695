"""`pytest --depinplace`. Without the flag this adds no hook and imports nothing."""

from __future__ import annotations

import importlib
from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--depinplace", action="store_true", help="fail a test on any in-place write that breaks autograd"
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--depinplace"):
        from depinplace.protocol.errors import CannotCheck

        try:
            importlib.import_module("depinplace.runtime.programs.live")  # checks the version of torch
        except CannotCheck as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(_Tracing(), "depinplace-tracing")


class _Tracing:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        from depinplace.api import trace

        report = None
        try:
            with trace() as report:
                result = yield
        except BaseException:
            if report and report.findings:
                item.add_report_section("call", "depinplace", str(report))
            raise
        if report.findings:
            pytest.fail(str(report), pytrace=False)
        return result
