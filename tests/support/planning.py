"""Makes plans for recorded machines, in this process."""

import json
from functools import cache

from tests.support.cli import machine_file
from trainready.core import documents
from trainready.hardware.detect import detect
from trainready.hardware.manifests import load_manifests
from trainready.hardware.snapshot import Snapshot
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

manifests = cache(load_manifests)


def case(name, **changes):
    """Returns the snapshot of that name in tests/machines, as a dict."""
    return json.loads(machine_file(name).read_text()) | changes


def machine_of(snapshot):
    return detect(documents.parse(json.dumps(snapshot).encode(), Snapshot), manifests())


def plan_of(snapshot, **request):
    return resolve(machine_of(snapshot), Request(**request), manifests())


def codes(plan):
    return {finding.code: finding.severity for finding in plan.findings}
