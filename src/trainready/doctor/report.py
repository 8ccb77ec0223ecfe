"""Writes a bug report: the machine's snapshot and `doctor`'s observations, with identities removed."""

from __future__ import annotations

import getpass
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from trainready import __version__
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.findings import Finding
from trainready.core.reporter import redact
from trainready.doctor.diagnosis import Case
from trainready.doctor.observation import Observation
from trainready.hardware.snapshot import Snapshot

LOG_CHARACTERS = 100_000
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|PASSWD|_KEY\b|CREDENTIAL")
TOKEN = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|pypi-|sk-)[\w-]{8,}"
    r"|(?i:(?<=bearer )|(?<=token[=:])|(?<=password[=:]))\S+"
)
SERIAL = re.compile(r"(?i)\b(GPU|MIG)-[0-9a-f][0-9a-f-]{3,}|\bunique_id (\d+)")
OTHER_IDENTITIES = (
    (r"(?i)\b(?<!GPU-)(?<!MIG-)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<uuid>"),
    (r"(?<![\w/.+-])[\w.+-]+@[A-Za-z][\w.-]*", "<user>@<host>"),
    (r"(?i)(/home/|/Users/|\\Users\\)[^/\\\s\"']+", r"\1<user>"),
    (r"(?i)^((?:PCI|ACPI|USB)\\[^\\]+)\\.+", r"\1"),  # the rest of an adapter's id may hold a serial number
    (r"(?i)(serial(?: number)?\s*[:=]\s*)\S+", r"\1<serial>"),
)
GPU_BOOT_OPTIONS = re.compile(
    r"(amdgpu|amd_iommu|iommu|ttm|amdttm|nvidia|nouveau|i915|xe|nomodeset|modprobe)\b"
)


class Report(Struct, frozen=True):
    """The part of a report that `doctor --machine` reads beside the snapshot."""

    environment: Observation | None = None


def observation_in(path: Path) -> Observation | None:
    return documents.read(
        path, Report, BadInput, "write the report again: `trainready doctor --report FILE`"
    ).environment


class Anonymizer:
    """Replaces user names, host names, secrets and serial numbers with placeholders."""

    def __init__(self, public_urls: Sequence[str]) -> None:
        self.public_hosts = {url.split("/")[2] for url in public_urls if "://" in url}
        self.serials: dict[str, int] = {}
        secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) > 7]
        self.literals = dict.fromkeys(secrets, "<secret>")
        if len(home := str(Path.home())) > 1:
            self.literals[home] = "~"
        host = socket.gethostname()
        self.words = dict.fromkeys({host, host.partition(".")[0]}, "<host>")
        with suppress(OSError, KeyError):
            self.words[getpass.getuser()] = "<user>"
        self.words |= {
            os.environ[name]: "<user>" for name in ("SUDO_USER", "USER", "USERNAME") if os.environ.get(name)
        }

    def text(self, text: str, *, names: bool) -> str:
        text = TOKEN.sub("<secret>", redact(text))
        for literal, placeholder in self.literals.items():
            text = re.sub(rf"{re.escape(literal)}(?!\w)", placeholder, text)
        text = re.sub(r"(?<=://)[^/\s`'\")]+|(?<=cannot reach )[^\s:]+(:\d+)?", self._host, text)
        text = SERIAL.sub(self._serial, text)
        for pattern, placeholder in OTHER_IDENTITIES:
            text = re.sub(pattern, placeholder, text)
        for word in sorted(filter(None, self.words), key=len, reverse=True) if names else ():
            text = re.sub(rf"(?<![\w<-]){re.escape(word)}(?![\w>-])", self.words[word], text)
        return text

    def log(self, text: str) -> str:
        """Anonymizes a log. It is never replayed, so names also go from words like `alice-data`."""
        text = self.text(text, names=False)
        for word in sorted(filter(None, self.words), key=len, reverse=True):
            pattern = rf"(?i)(?<![a-z0-9<]){re.escape(word)}(?![a-z0-9>])"
            text = re.sub(pattern, self.words[word], text)
        return text

    def _host(self, found: re.Match[str]) -> str:
        return found[0] if found[0] in self.public_hosts else "<host>"

    def _serial(self, found: re.Match[str]) -> str:
        """Replaces a GPU's id with the same made-up id in every spelling, so that masks still match it."""
        digits = f"{int(found[2]):016x}" if found[2] else found[0][4:].lower()
        if not digits.strip("0"):
            return found[0]
        known = next(
            (each for each in self.serials if each.startswith(digits) or digits.startswith(each)), digits
        )
        number = self.serials.setdefault(known, len(self.serials) + 1)
        return f"unique_id {number}" if found[2] else f"{found[1]}-{number:016x}"

    def value(self, value: Any, *, names: bool = True, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.value(item, names=names, key=name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, names=names, key=key) for item in value]
        if not isinstance(value, str):
            return value
        # A user or host called `cpu` or `torch` must not rename a backend or a package.
        is_bare_word = not re.search(r"[\s/\\]", value)
        is_requirement = key == "requires" and "@" not in value
        return self.text(value, names=names and not is_bare_word and not is_requirement)


def write_report(path: Path, snapshot: Snapshot, case: Case, findings: Sequence[Finding], log: str) -> None:
    anonymizer = Anonymizer([build.index for build in case.manifests.build] + ["https://github.com"])
    evidence = msgspec.to_builtins(snapshot)
    files = evidence.get("files", {})
    if "/proc/cmdline" in files:  # it can name disks, hosts and keys
        files["/proc/cmdline"] = " ".join(filter(GPU_BOOT_OPTIONS.match, files["/proc/cmdline"].split()))
    if "/etc/os-release" in files:
        files["/etc/os-release"] = "".join(
            re.findall(r"^(?:PRETTY_NAME|ID|VERSION_ID)=.*\n?", files["/etc/os-release"], re.M)
        )
    seen = {
        "trainready": __version__,
        "plan": case.plan.document(),
        "findings": [finding.document() for finding in findings],
        "environment": msgspec.to_builtins(case.seen),
    }
    # Kernel files and tools' output have fixed words, which a user's name may happen to be.
    report = anonymizer.value(evidence, names=False) | anonymizer.value(seen)
    documents.write(path, report | {"log": anonymizer.log(log[-LOG_CHARACTERS:])})
