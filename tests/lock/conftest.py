import os
from contextlib import ExitStack

import pytest

from ci.loopback import serve
from tests.support import amd_index, indexes
from tests.support.planning import case, plan_of
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build.assemble import assemble
from trainready.env.build.context import InstallContext
from trainready.env.inspect import contents
from trainready.env.store.generation import Record


class World:
    """A user, a mirror of the vendors' hosts and a default index, for trainready in this process or not."""

    def __init__(self, user, monkeypatch, servers):
        self.user, self.monkeypatch, self.servers = user, monkeypatch, servers
        self.folder, self.mirror, self.default = user.folder, user.folder / "mirror", user.folder / "default"
        self.home = Home(user.home)
        for name in set(os.environ) - set(user.env):
            monkeypatch.delenv(name)
        monkeypatch.chdir(user.folder)
        self.vendors = self.serve(self.mirror, redirects=True)
        self.index = self.serve(self.default, missing_status=404)
        self.set(**user.env)
        self.set(**{name: None for name in user.env if name.lower().endswith("_proxy")})
        self.set(TRAINREADY_MIRROR=self.vendors.url, PIP_INDEX_URL=self.index.url)
        self.set(UV_HTTP_RETRIES="0", UV_PYTHON_DOWNLOADS="never")

    def serve(self, root, **habits):
        return self.servers.enter_context(serve(root, **habits))

    def set(self, **variables):
        for name, value in variables.items():
            if value is None:
                self.user.env.pop(name, None)
                self.monkeypatch.delenv(name, raising=False)
            else:
                self.user.env[name] = str(value)
                self.monkeypatch.setenv(name, str(value))

    def plan(self, name, **request):
        self.planned = plan_of(case(name), **request)
        return self.planned

    def stock(self, candidate, packages=None, **habits):
        """The vendor has the build and stale copies; the default index has namesakes and a newer torch."""
        packages = packages or indexes.vendor_packages(candidate)
        stale = [indexes.Package("sympy", "1.13"), indexes.Package("numpy", "1.0")]
        publish = amd_index.publish if candidate.devices and not habits else indexes.publish
        publish(indexes.index_of(self.mirror, candidate), [*packages, *stale], **habits)
        others = [*indexes.common_packages(candidate), indexes.torch("99.0", backend="cuda")]
        indexes.publish(self.default, [*others, *indexes.placeholders(packages)], hashes=True, metadata=True)
        return packages

    def lock(self, candidate, added=()):
        self.home.root.mkdir(exist_ok=True)
        self.context = InstallContext(self.home, self.planned.machine, Reporter(self.home.log))
        pythons = self.context.pythons
        lock = self.context.locker.lock(
            candidate, lambda minors: pythons.installed(minors, candidate).minor, added
        )
        return self.context.sized(lock)

    def install(self, candidate):
        """As far as the smoke test, which no made-up torch would pass. Returns the installed versions."""
        lock = self.lock(candidate)
        python = self.context.pythons.installed([lock.python], candidate)
        record = Record(
            created="",
            request=self.planned.request,
            candidate=candidate,
            python=lock.python,
            runtime="",
            archs=(),
            os=self.planned.machine.system.os,
            masks={},
        )
        self.site = contents.site_packages(assemble(self.context, lock, python, record).venv)
        return contents.installed_versions(self.site)


@pytest.fixture
def world(user, monkeypatch):
    with ExitStack() as servers:
        yield World(user, monkeypatch, servers)
