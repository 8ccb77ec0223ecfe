"""Stand-ins for AMD's index and for vLLM's ROCm index, which behave like the real ones.

AMD's pages lie in a folder for each product, to which the index redirects. A link is a bare file name with
`+` as `%2B`, and has no hash and no `.metadata`. The server serves ranges, and 403 for a missing name.
"""

from dataclasses import replace
from urllib.parse import quote

from tests.support import indexes
from tests.support.indexes import LARGE, Package

DEVICES = ("gfx1030", "gfx1100", "gfx1151", "gfx1201")
LINUX, WINDOWS = "py3-none-linux_x86_64", "py3-none-win_amd64"
# One label covers several releases of torch. No torchvision says which of them it was compiled for.
TORCHVISIONS = {
    "rocm7.14.0": ["0.26.0", "0.27.0"],
    "rocm10.0.0": ["0.27.0", "0.28.0", "0.29.0"],
    "rocm10.1.0": ["0.28.0", "0.29.0a0"],
    "rocm10.2.0": ["0.29.0", "0.29.2"],
}
TORCHAUDIO = "2.11.0.2"
VLLM_TRITON = "3.8.0+git669b31ac"

# `rocm-sdk`: on first use it expands the development files, and it needs the core package beside them.
ROCM_SDK = """import pathlib, sys, tarfile
import _rocm_sdk_core, rocm_sdk_devel
archive = pathlib.Path(rocm_sdk_devel.__file__).with_name("_devel.tar")
if archive.exists():
    with tarfile.open(archive) as file:
        file.extractall(archive.parents[1])
    archive.unlink()
if sys.argv[1:] == ["path", "--root"]:
    print(archive.parents[1] / "_rocm_sdk_devel")
"""


def packages(candidate, devices=DEVICES):
    """Returns the candidate's packages: Linux's torch first, and the `rocm` source distribution last."""
    version, release = candidate.version, f"{candidate.runtime}.0"
    triton = Package("triton", f"{candidate.triton}.0+git1.{candidate.label}", tag=LINUX)
    requires = [f"rocm[libraries]=={release}"]
    sdk = [f"rocm-sdk-core=={release}"]
    sdk += [f'rocm-sdk-{part}=={release}; extra == "{part}"' for part in ("libraries", "devel")]
    core = {"_rocm_sdk_core/__init__.py": "", "_rocm_sdk_core/lib/librocdxg.so.1": "bridge"}
    others = [
        triton,
        Package("rocm-sdk-core", release, files=core),
        Package("rocm-sdk-libraries", release, padding=LARGE),
    ]
    for device in devices:
        extra, group = f'; extra == "device-{device}"', f"amd-torch-device-{device[:-1]}x"
        requires += [f"amd-torch-device-{device}=={version}{extra}", f"{group}=={version}{extra}"]
        sdk.append(f"rocm-sdk-device-{device}=={release}{extra}")
        others += [
            Package(f"amd-torch-device-{device}", version, [f"rocm[device-{device}]"]),
            Package(group, version),
            Package(f"rocm-sdk-device-{device}", release, padding=LARGE),
        ]
    # Linux's wheel asks for Triton with no platform marker, and Windows' does not ask.
    on_linux = [*requires, f"triton=={triton.version}"]
    return [
        indexes.torch(version, on_linux, backend="rocm", padding=LARGE, tag=LINUX),
        indexes.torch(version, requires, backend="rocm", padding=LARGE, tag=WINDOWS),
        *others,
        Package("rocm", release, sdk, {"rocm_sdk/__main__.py": ROCM_SDK}, sdist=True),
    ]


def siblings(candidate, devices=DEVICES):
    """Returns torchaudio, and every torchvision of the candidate's label with its device packages."""
    found = [Package("torchaudio", f"{TORCHAUDIO}+{candidate.label}", ["torch"])]
    for number in TORCHVISIONS[candidate.label]:
        version = f"{number}+{candidate.label}"
        extras = [f'amd-torchvision-device-{each}=={version}; extra == "device-{each}"' for each in devices]
        found.append(Package("torchvision", version, ["torch", *extras]))
        found += [Package(f"amd-torchvision-device-{each}", version) for each in devices]
    return found


def devel(candidate):
    """Returns the wheel of the headers and the compiler, which `rocm-sdk` expands."""
    archive = indexes.tar({"_rocm_sdk_devel/include/thrust/complex.h": b"from the wheel"})
    files = {"rocm_sdk_devel/__init__.py": "", "rocm_sdk_devel/_devel.tar": archive}
    return Package("rocm-sdk-devel", f"{candidate.runtime}.0", files=files)


def folder_of(index, name):
    product = "core" if name.startswith("rocm") else "pytorch"
    return index.parent / product / index.name / name


def publish(index, published):
    """Adds the packages to the index, with a link for each that the server turns into a redirect."""
    index.mkdir(parents=True, exist_ok=True)
    for package in published:
        folder = folder_of(index, package.name)
        indexes.list_file(folder.parent, package.name, package.write(folder), link="")
        if not (index / package.name).exists():
            (index / package.name).symlink_to(folder, target_is_directory=True)


def publish_vllm(mirror, candidate, devices, *, pins_siblings):
    """Publishes vLLM's index.

    vLLM builds its own Triton, and republishes AMD's torch under the same file name to ask for it.
    Its index links to AMD's other files, but leaves out the packages that a group of devices shares.
    """
    profile = candidate.profile("vllm")
    index = mirror / profile.index.partition("://")[2]
    torch, _, *others = packages(candidate, devices)
    vision = f"0.28.0+{candidate.label}"
    linked = [each for each in others if each.name != "triton" and not each.name.endswith("x")]
    linked += [each for each in siblings(candidate, devices) if each.version == vision]
    linked += siblings(candidate, devices)[:1]
    for package in linked:
        folder = folder_of(indexes.index_of(mirror, candidate), package.name)
        url = f"https://{folder.relative_to(mirror).as_posix()}/{quote(package.filename)}"
        (index / package.name).mkdir(parents=True, exist_ok=True)
        (index / package.name / "index.html").write_text(f'<a href="{url}">{package.filename}</a>\n')

    triton = f"triton=={VLLM_TRITON}"
    torch = replace(torch, requires=[*torch.requires[:-1], triton])
    needs = [f"torch=={torch.version}", triton, "amdsmi"]
    if pins_siblings:
        needs += [f"torchvision=={vision}", f"torchaudio=={TORCHAUDIO}+{candidate.label}"]
    else:
        needs += ["torchvision", "torchaudio"]
    vllm = Package("vllm", profile.packages[0].partition("==")[2], needs)
    indexes.publish(index, [torch, Package("triton", VLLM_TRITON), Package("amdsmi", "27.0"), vllm])
