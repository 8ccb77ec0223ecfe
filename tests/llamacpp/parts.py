"""A home without its packages, a mirror of a release, and builds that lead to the real llama.cpp."""

import hashlib
import io
import shlex
import tarfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tests.support.llama import real_llama
from trainready.core import documents
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import Manifests
from trainready.llamacpp.provide import provide
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

RADEON = "  ROCm0: AMD Radeon RX 7900 XTX (24560 MiB, 24000 MiB free)"
VULKAN = "  Vulkan0: AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)"


def server_script(listing="", more=""):
    """It lists a GPU that this machine lacks, and then computes with the real llama.cpp on the CPU."""
    return f"""#!/bin/sh
if [ "$1" = --list-devices ]; then echo 'Available devices:'; echo "{listing}"; exit; fi
shift 2
exec {shlex.quote(str(real_llama().program("llama-server")))} --device none "$@" {more}
"""


def programs(listing="", more=""):
    return {"llama-server": server_script(listing, more), "llama-quantize": "#!/bin/sh\n"}


def write_build(folder, listing="", more=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in programs(listing, more).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def pack(path, files, top="llama/"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
    else:
        with tarfile.open(path, "w:gz") as tar:
            for name, text in files.items():
                member = tarfile.TarInfo(top + name)
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Listener(Reporter):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, text):
        self.lines.append(text)

    @property
    def text(self):
        return "\n".join(self.lines)


@dataclass
class Bench:
    home: Home
    mirror: Path
    manifests: Manifests
    preset: str = "cpu-linux"
    heard: Listener = field(default_factory=Listener)

    def _on_mirror(self, url):
        return self.mirror / url.replace("{tag}", self.manifests.llama[0].id).partition("://")[2]

    def publish(self, name, files, *, runtime=False, **changes):
        """Puts an asset on the mirror, and its hash into the manifests."""
        asset = next(each for each in self.manifests.llama_asset if each.id == name)
        asset = replace(asset, **changes)
        path = self._on_mirror(
            f"{self.manifests.llama[0].assets}/{asset.runtime_file if runtime else asset.file}"
        )
        sha256 = pack(path, files)
        asset = replace(asset, **{"runtime_sha256" if runtime else "sha256": sha256} | changes)
        assets = tuple(asset if each.id == name else each for each in self.manifests.llama_asset)
        self.manifests = replace(self.manifests, llama_asset=assets)
        return path

    def publish_source(self, files):
        release = self.manifests.llama[0]
        sha256 = pack(self._on_mirror(release.archive), files)
        self.manifests = replace(self.manifests, llama=(replace(release, sha256=sha256),))

    def plan(self):
        return resolve(preset_machine(self.preset, self.manifests), Request(), self.manifests)

    def provide(self, wanted="auto", **options):
        plan, generation = self.plan(), state.active_generation(self.home)
        documents.write(generation.record_file, replace(generation.record(), candidate=plan.candidates[0]))
        self.heard = Listener()
        context = InstallContext(self.home, plan.machine, self.heard)
        return provide(context, plan, self.manifests, wanted, **{"may_compile": False} | options)
