"""Tiny wheels and source distributions, and indexes of them that behave like the vendors'."""

import base64
import hashlib
import io
import re
import subprocess
import tarfile
import zipfile
from dataclasses import dataclass, field
from importlib.metadata import distribution
from urllib.parse import quote

from packaging.requirements import Requirement

LARGE = 2_000_000  # bytes of padding that stand for gigabytes

# A stand-in for setuptools: its wheel is the one that the source distribution carries.
BACKEND = """import glob, os, shutil
def build_wheel(folder, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
"""


@dataclass
class Package:
    """A wheel, or with `sdist` a source distribution. `files` maps paths to their contents."""

    name: str
    version: str
    requires: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    tag: str = "py3-none-any"
    padding: int = 0
    sdist: bool = False

    @property
    def stem(self):
        return f"{self.name.replace('-', '_')}-{self.version}"

    @property
    def filename(self):
        return f"{self.stem}.tar.gz" if self.sdist else f"{self.stem}-{self.tag}.whl"

    @property
    def metadata(self):
        extras = sorted(set(re.findall(r'extra == "(.+?)"', " ".join(self.requires))))
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Provides-Extra: {extra}" for extra in extras]
        return "\n".join([*lines, *(f"Requires-Dist: {line}" for line in self.requires), ""])

    def wheel(self):
        info = f"{self.stem}.dist-info"
        files = self.files | ({f"{self.stem}.bin": bytes(self.padding)} if self.padding else {})
        files[f"{info}/METADATA"] = self.metadata
        files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {self.tag}\n"
        rows = [record_row(name, content) for name, content in files.items()]
        files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"])
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, text in files.items():
                archive.writestr(zipfile.ZipInfo(name), text)
        return content.getvalue()

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / self.filename
        if not self.sdist:
            path.write_bytes(self.wheel())
            return path
        project = b'[build-system]\nrequires = ["setuptools>=70.2"]\nbuild-backend = "tiny_backend"\n'
        members = {"pyproject.toml": project, f"{self.stem}-{self.tag}.whl": self.wheel()}
        path.write_bytes(tar({f"{self.stem}/{name}": content for name, content in members.items()}, "w:gz"))
        return path


def record_row(name, content):
    """Returns the line that a wheel's RECORD has for that file."""
    if isinstance(content, str):
        content = content.encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def tar(members, mode="w"):
    with tarfile.open(fileobj=(output := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return output.getvalue()


def wheelhouse(folder, packages):
    for package in packages:
        package.write(folder)
    return folder


def publish(index, packages, *, hashes=False, metadata=False, link="../files/"):
    """Adds to a PEP 503 tree. The files lie in its `files`, and `link` is how its pages name that folder."""
    for package in packages:
        path = package.write(index / "files")
        if beside := metadata and not package.sdist:
            path.with_name(f"{path.name}.metadata").write_text(package.metadata)
        list_file(index, package.name, path, hashes=hashes, metadata=beside, link=link)
    return index


def list_file(index, name, path, *, hashes=False, metadata=False, link="../files/"):
    fragment = f"#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}" if hashes else ""
    attribute = ' data-core-metadata="true"' if metadata else ""
    (index / name).mkdir(parents=True, exist_ok=True)
    with (index / name / "index.html").open("a") as page:
        page.write(f'<a href="{link}{quote(path.name)}{fragment}"{attribute}>{path.name}</a>\n')


def index_of(mirror, candidate):
    return mirror / candidate.index.partition("://")[2]


def setuptools(version="81.0.0"):
    return Package("setuptools", version, files={"tiny_backend.py": BACKEND})


def torch(version, requires=(), *, backend="cpu", **options):
    runtime = {"rocm": "hip", "cuda": "cuda", "xpu": "xpu"}.get(backend)
    files = {"torch/__init__.py": "", "torch/version.py": f"{runtime} = '1.0'\n" if runtime else ""}
    return Package("torch", version, ["sympy>=1.13", "setuptools", *requires], files, **options)


def common_packages(candidate):
    """Returns what the default index holds for a candidate, in the lowest versions that it accepts."""
    packages = [setuptools(), Package("sympy", "1.14")]
    for need in map(Requirement, candidate.requirements):
        version = next((each.version for each in need.specifier if each.operator in (">=", "==")), "1.0")
        packages.append(Package(need.name, version, ["torch"] * (need.name in ("peft", "bitsandbytes"))))
    return packages


def vendor_packages(candidate, devices=None):
    """Returns the candidate's torch, followed by what its vendor publishes with it."""
    if candidate.devices:
        from tests.support import amd_index

        return amd_index.packages(candidate, devices or amd_index.DEVICES)
    name = {"rocm": "triton-rocm", "xpu": "triton-xpu", "cuda": "triton"}.get(candidate.backend)
    others = [Package(name, f"{candidate.triton}.0")] if name else []
    requires = [f'{each.name}=={each.version}; sys_platform == "linux"' for each in others]
    return [torch(candidate.version, requires, backend=candidate.backend, padding=LARGE), *others]


def real_pip():
    """Returns the pip that runs beside these tests, for a source build in a made-up environment."""
    pip = distribution("pip")
    files = {str(path): path.read_binary() for path in pip.files if path.parts[0] == "pip"}
    return Package("pip", pip.version, files={name: files[name] for name in files if ".pyc" not in name})


def placeholders(packages):
    """Returns unrelated packages of the same names, in the same version and in a higher one."""
    return [
        Package(package.name, version, files={f"placeholder_{package.stem}.txt": ""})
        for package in packages
        if package.name != "torch"
        for version in (package.version.partition("+")[0], "99.0")
    ]


def private_authority(folder, names=("IP:127.0.0.1",)):
    """Returns a root certificate, and a certificate with its key that the root has signed for the names."""
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    root = "-subj /CN=root -keyout root.key -out root.pem -addext keyUsage=keyCertSign"
    server = (
        "-subj /CN=server -keyout server.key -out server.crt -CA root.pem -CAkey root.key "
        f"-addext subjectAltName={','.join(names)} -addext basicConstraints=CA:FALSE"
    )
    for arguments in (root, server):
        subprocess.run([*new, *arguments.split()], cwd=folder, check=True, capture_output=True)
    (folder / "server.pem").write_text(
        (folder / "server.crt").read_text() + (folder / "server.key").read_text()
    )
    return folder / "root.pem", folder / "server.pem"
