"""These tests run only when they are named, and fail where Wine or micromamba is missing."""

import shutil

import pytest

from ci.wine import wheels
from ci.wine.prefix import Prefix
from ci.wine.provision import provision
from tests.support.cli import REPOSITORY
from tests.support.prepared import FOLDER
from tests.wine.account import WHEELS, Account

DOWNLOADS = FOLDER / "wine/downloads"


@pytest.fixture(scope="session")
def account():
    prefix = Prefix(FOLDER / "wine/prefix")
    provision(prefix)
    wheels.gather(prefix.host_path(WHEELS), DOWNLOADS)
    with prefix.booted():
        account = Account(prefix)
        account.reset()
        shutil.copy(REPOSITORY / "install.ps1", account.work)
        yield account


@pytest.fixture(scope="session")
def manager_wheel(account):
    return wheels.build_manager(account.work / "first release", DOWNLOADS)
