"""Writes the docker and podman commands that start a profile's image on this machine's GPUs."""

from __future__ import annotations

import shlex

from trainready.hardware.machine import MASKS
from trainready.hardware.manifests import Profile
from trainready.resolve.plan import Candidate

AMD = "--device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined"
GPU_FLAGS = {
    # A group's name may be missing in the image, or have another number there.
    "docker": {
        "rocm": f'{AMD} --group-add video --group-add "$(stat -c %g /dev/kfd)"',
        "cuda": "--gpus all",
    },
    "podman": {
        "rocm": f"{AMD} --security-opt label=disable --group-add keep-groups",
        "cuda": "--device nvidia.com/gpu=all --security-opt label=disable",
    },
}
MASK_VARIABLES = {name for names in MASKS.values() for name in names}


def commands(row: Profile, candidate: Candidate, user_env: dict[str, str]) -> dict[str, str]:
    """Returns the command for each container engine. GPUs that `user_env` hides stay hidden."""
    masks = {name: value for name, value in (user_env | candidate.env).items() if name in MASK_VARIABLES}
    variables = [f"-e {shlex.quote(f'{name}={value}')}" for name, value in (masks | row.env).items()]
    ports = [f"-p 127.0.0.1:{port}:{port}" for port in row.ports]
    folder = '-v "$PWD:/work"' + ("" if row.keeps_folder else " -w /work")
    rest = ["--ipc host", *variables, *ports, folder, shlex.join([str(row.image), *row.arguments])]
    return {
        engine: " ".join(filter(None, [f"{engine} run --rm -it", flags.get(candidate.backend), *rest]))
        for engine, flags in GPU_FLAGS.items()
    }
