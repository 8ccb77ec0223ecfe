from pathlib import Path

from trainready.env.build.user_packages import Additions
from trainready.env.inspect.contents import Package
from trainready.env.store.generation import Generation


def test_removal_takes_what_came_through_an_extra_and_spares_what_pip_was_asked_for():
    added = (
        Package("datasets", "1", ("fsspec[http]", "pandas", "six")),
        Package("aiohttp", "1"),
        Package("pandas", "1"),
        Package("six", "1", requested=True),
    )
    base = (Package("fsspec", "1", ('aiohttp; extra == "http"',)),)
    additions = Additions(Generation(Path("1")), added, {}, base)
    assert additions.roots == ["datasets", "six"]
    assert additions.without(["datasets"]).names == ["six"]
