"""Checks that a candidate has code for a GPU, independently of the resolver."""


def assert_covered(candidate, archs, system):
    for arch in filter(None, archs):
        if candidate["backend"] == "rocm":
            override = candidate["env"].get("HSA_OVERRIDE_GFX_VERSION") if system != "windows" else None
            wanted = "gfx{}{:x}{:x}".format(*map(int, override.split("."))) if override else arch
            assert wanted in candidate["targets"], candidate
        elif candidate["backend"] == "cuda":
            gpu, runtime = int(arch[3:]), tuple(map(int, candidate["runtime_version"].split(".")))
            jetson = gpu in (53, 62, 72) or (gpu == 87 and runtime < (13, 2))
            runs = {f"sm_{number}" for number in range(gpu if jetson else gpu // 10 * 10, gpu + 1)}
            runs |= {f"compute_{number}" for number in range(gpu + 1)}
            assert runs & set(candidate["targets"]), candidate
