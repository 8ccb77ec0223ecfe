"""A pytest plugin for CI, where a test that skips for lack of a tool would hide that it never ran."""

import re

import pytest

# The reasons that no set-up can remove. The emulator's tests have a step of their own.
UNAVOIDABLE = re.compile("GPU|NVML|emulat")


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips", action="store_true", help="fail tests that skip, unless for lack of a GPU"
    )


def fail_if_skipped(report, config):
    if not config.getoption("forbid_skips") or not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, reason = report.longrepr
    if not UNAVOIDABLE.search(reason):
        report.outcome = "failed"
        report.longrepr = f"{reason}\nWith --forbid-skips, only a missing GPU excuses a test."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)
