"""Defines which files in the home are trainready's, and so may be deleted.

Models have receipts, downloads have a record, and installed packages have their RECORD files. Other files
are recognised by the names that any release has given them. A folder that a tool fills, such as a bucket of
uv's cache, counts as a whole.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from trainready.core import receipts
from trainready.core.home import Home
from trainready.env.inspect import contents, integrity

NOT_OURS = "trainready did not write it"
NOT_DOWNLOADED = "trainready has no record of downloading it"
CHANGED = "it has changed since trainready wrote it"
AGENT_STATE = "it holds a coding agent's settings or history"

Rule = Callable[[Path], str | None]
"""Returns the reason to keep a file, or None if it is ours to delete."""


def _any_of(*patterns: str) -> str:
    """Joins regular expressions. They are compiled later, since commands that must start fast import this."""
    return "(?s)" + "|".join(patterns)


_HEX = "[0-9a-f]+"
_STAGED_FILE = r"(.*/)?\.[^/]+\.(json|toml|whl)\.\d+"  # what a killed `replace_file` leaves
_VENV = (
    r"pyvenv\.cfg|CACHEDIR\.TAG|\.gitignore|\.lock|lib64",
    r"(bin|Scripts)/(python[\d.tw]*(\.exe)?|(de)?activate(_this\.py|\.\w+)?|pydoc\.bat)",
    r".*/site-packages/(_virtualenv\.(py|pth)|[^/]+\.dist-info/.*)",
    r".*/__pycache__/[^/]+\.pyc(\.\d+)?",
)
_GENERATION = _any_of(
    *_VENV,
    _STAGED_FILE,
    r"(environment|evidence|last-failure|node)\.json|pylock\.toml|trainready-(constraints|excludes)\.txt",
    r"place|waiting|broken|\.deleted|variables|in-use(\.free)?|specimen/smoke\.\w+",
    rf"cache/(triton|inductor)/.*|runtimes/{_HEX}(\.{_HEX}\.part)?/.*|scratch/(lock|run-\w{{8}}/.*)",
)
_WHEELHOUSE = _any_of(
    r"[^/]+\.(whl|zip|tar\.gz)(\.[0-9a-f]{12})?\.part",
    r"built/[^/]+-[0-9a-f]{12}/([^/]+\.whl|build\.log)",
    _STAGED_FILE,
)
_UV_BUCKETS = (
    "archive|binaries|builds|environments|flat-index|git|interpreter|osv|python|sdists|simple|wheels"
)
_BY_NAME = {
    "scratch": _any_of(
        r"(tmp|bundle-)[a-z0-9_]{8}/.*|pylock\.toml|trainready_runtime-[^/]+\.whl", _STAGED_FILE
    ),
    "uv-cache": _any_of(r"CACHEDIR\.TAG|\.gitignore|\.lock|\.tmp\w{6}(/.*)?", rf"({_UV_BUCKETS})-v\d+/.*"),
    "bootstrap-uv": _any_of(r"uv(\.exe)?"),
    "pythons": _any_of(r"cpython-3[^/]*(/.*)?|\.gitignore|\.lock|\.(temp|cache)/.*"),
    "managers": _any_of(
        r"manager-\w+/((bin|Scripts|[Ll]ib|uv|bundle)/.*|uv\.(tar\.gz|zip)|uv)",
        rf"manager-\w+/({_VENV[0]})",
    ),
    "llama.cpp": _any_of(
        r"lock|llama\.json|source-\w+\.log|builds/[0-9a-f]{10}(\.part|\.work)?/.*",
        r"tools/(\.lock|(bin|Scripts|cmake[^/]*|ninja[^/]*)/.*)",
        r"converter/(\d+(-[0-9a-f]{4})?(\.part)?|partial)/.*",
        _STAGED_FILE,
    ),
    "studio/packages": _any_of(rf"lock|({_HEX}(\.part)?|partial)/.*"),
    "studio/jobs": _any_of(rf"{_HEX}/(job\.json|result|log|lock|stop|stopping|images)", _STAGED_FILE),
    "studio/runs": _any_of(r"[0-9a-f]{16}\.json", _STAGED_FILE),
}
SERVER_NAME = r"\d{8}-\d{6}-[0-9a-f]{4}"
_SERVING = _any_of(
    rf"key\.(json|lock)|logs/{SERVER_NAME}\.log|servers/{SERVER_NAME}\.(json|lock)|\w+/port-\d+\.json",
    _STAGED_FILE,
)
_AGENT_FOLDERS = _any_of(r"(claude|codex|opencode|hermes|openclaw)/.*")
_MODEL_SCRATCH = _any_of(
    r"converted/[0-9a-f]{12}/(lock|[0-9a-f]{12}/\.[^/]+\.gguf\.partial/.*)",
    r"hub/[^/]+/(\.lock|\w{12}/.*\.(?i:gguf)\.[0-9a-f]{12}\.part)",
    rf"(converted|hub)/.*/\.[^/]+{re.escape(receipts.IN_FOLDER)}",
    _STAGED_FILE,
)
_CONVERTED = r"converted/[0-9a-f]{12}/[0-9a-f]{12}/[^/]+-q8_0\.(gguf|Modelfile)"
_FETCHED = r"hub/[^/]+/(?P<hash>[0-9a-f]{12})/.*\.(?i:gguf)"


def rules(home: Home) -> dict[Path, Rule]:
    """Returns the rule for each of the home's folders, except those of the generations."""
    by_name = {home.root / name: _by_name(home.root / name, ours) for name, ours in _BY_NAME.items()}
    return by_name | {
        home.wheelhouse: _wheelhouse_rule(home),
        home.serving: lambda file: _in_serving(home.serving, file),
        home.models: lambda file: in_models(home.models, file),
    }


def _name(folder: Path, file: Path) -> str:
    return str(file)[len(str(folder)) + 1 :].replace(os.sep, "/")  # far quicker than `relative_to`


def _by_name(folder: Path, ours: str) -> Rule:
    return lambda file: None if re.fullmatch(ours, _name(folder, file)) else NOT_OURS


def generation_rule(folder: Path) -> Rule:
    """Returns the rule for a generation's folder, or for its virtual environment if that lies elsewhere."""
    site = contents.site_packages(folder)
    installed = {
        os.path.normcase(os.path.normpath(f"{site}{os.sep}{path}"))
        for info in contents.info_folders(site)
        for path, _, _ in integrity.recorded_files(info) or ()
    }

    def why_keep(file: Path) -> str | None:
        if os.path.normcase(file) in installed or re.fullmatch(_GENERATION, _name(folder, file)):
            return None
        if file.is_symlink() and file.is_relative_to(site) and len(file.readlink().parts) == 1:
            return None  # a link that we made to a library beside it
        if file.suffix == ".pyc" and file.is_relative_to(site):  # `recorded_files` leaves bytecode out
            return None
        return NOT_OURS

    return why_keep


def _wheelhouse_rule(home: Home) -> Rule:
    """Reads the record at once, since it may be inferred from generations that are about to be deleted."""
    from trainready.env.store import downloads
    from trainready.packages.sources import inventory
    from trainready.packages.sources.download import digest_of

    hashes = downloads.recorded(home)

    def why_keep(file: Path) -> str | None:
        name = _name(home.wheelhouse, file)
        if name == inventory.NAME or re.fullmatch(_WHEELHOUSE, name):
            return None
        if name not in hashes or file.is_symlink():
            return NOT_DOWNLOADED
        return None if digest_of(file).hexdigest() == hashes[name] else CHANGED

    return why_keep


def _in_serving(folder: Path, file: Path) -> str | None:
    name = _name(folder, file)
    if re.fullmatch(_SERVING, name):
        return None
    return AGENT_STATE if re.fullmatch(_AGENT_FOLDERS, name) else NOT_OURS


def in_models(models: Path, file: Path) -> str | None:
    """The rule for the GGUF files that `chat` and `serve` download or convert."""
    name = _name(models, file)
    if re.fullmatch(_MODEL_SCRATCH, name):
        return None
    converted, fetched = re.fullmatch(_CONVERTED, name), re.fullmatch(_FETCHED, name)
    if file.is_symlink() or not (converted or fetched):
        return NOT_OURS  # an export of the user's own has a receipt too
    gguf = file.with_suffix(".gguf") if converted else file
    if converted and not receipts.beside(gguf).exists():  # a projector is in the receipt of its model
        gguf = gguf.with_name(gguf.name.removeprefix("mmproj-"))
    receipt = receipts.beside(gguf)
    if receipt.exists():
        unchanged = receipts.check(receipt)
        if file.name not in unchanged:
            return NOT_OURS
        return None if unchanged[file.name] else CHANGED
    # The first release wrote no receipts.
    if fetched:
        return None if _is_download(file, fetched["hash"]) else NOT_OURS
    modelfile = file.with_suffix(".Modelfile")
    if file == modelfile:
        return None if receipts.is_generated_modelfile(modelfile, gguf) else CHANGED
    if not modelfile.is_file():
        return NOT_OURS
    return CHANGED if receipts.is_later(gguf, modelfile.stat().st_mtime) else None


def _is_download(file: Path, folder_name: str) -> bool:
    """Recognises a download by its folder, which is named after the SHA-256 of the model's first file."""
    from trainready.packages.sources.download import digest_of

    first = file.with_name(re.sub(r"-\d{5}(?=-of-\d{5}\.)", "-00001", file.name))
    if not first.is_file():
        return False
    if first != file:
        return not receipts.is_later(file, file.parent.stat().st_mtime)
    return digest_of(file).hexdigest().startswith(folder_name)
