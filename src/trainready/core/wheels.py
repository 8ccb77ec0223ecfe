"""Writes pure-Python wheels. The manager packs itself and the runtime without a build backend."""

from __future__ import annotations

import base64
import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from trainready_runtime.core.storage import replace_file

_WHEEL_METADATA = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def record_hash(sha256_digest: bytes) -> str:
    """Returns a hash as a wheel's RECORD file spells it."""
    return "sha256=" + base64.urlsafe_b64encode(sha256_digest).rstrip(b"=").decode()


def write_wheel(
    folder: Path, name: str, version: str, files: Mapping[str, bytes], metadata: Mapping[str, bytes]
) -> Path:
    """Writes a wheel into `folder`, and returns its path. The same input gives the same bytes.

    `metadata` holds the files for `.dist-info`, apart from WHEEL and RECORD.
    """
    info = f"{name}-{version}.dist-info"
    members = {**files, **{f"{info}/{file}": content for file, content in metadata.items()}}
    members[f"{info}/WHEEL"] = _WHEEL_METADATA
    rows = [
        f"{member},{record_hash(hashlib.sha256(content).digest())},{len(content)}\n"
        for member, content in sorted(members.items())
    ]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for member, content in sorted(members.items()):
            wheel.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_DEFLATED)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    replace_file(path, archive.getvalue())
    return path
