"""Runs the runtime with faults planted in the libraries around it: `faults.py FAULT...`."""

import dataclasses
import importlib.abc
import importlib.util
import os
import runpy
import sys


def after_import(name, change):
    """Calls `change` on a module once it is imported. The runtime must be the first to import it."""
    if name in sys.modules:  # in a fork of warm.py
        change(sys.modules[name])
        return

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname, path, target=None):
            if fullname != name:
                return None
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
            return spec

    sys.meta_path.insert(0, Finder())


def wrap(module, path, wrapper):
    """Redirects calls of `module.path` to `wrapper(original, ...)`."""

    def change(owner):
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent)
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    after_import(module, change)


def wrap_operation(family, name, wrapper):
    def changed(make):
        operations = make()
        original = getattr(operations, name)
        return dataclasses.replace(operations, **{name: lambda *a, **k: wrapper(original, *a, **k)})

    wrap("trainready_kernels", f"{family}_operations", changed)


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def scale_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


def wrong_kernel_gradient():
    wrap_operation("triton", "rms_norm", lambda real, x, w, eps: real(x, scale_gradient(w, 1.05), eps))


def nan_in_kernel():
    def rope(real, *args):
        q, k = real(*args)
        k = k.clone()
        k[-1, -1, -1, -1] = float("nan")
        return q, k

    wrap_operation("triton", "rope", rope)


def kernel_writes_nothing():
    def swiglu(real, gate, up):
        real(gate, up)  # frees memory that holds the right answer, for the allocator to hand out again
        return gate.new_empty(gate.shape)

    wrap_operation("triton", "swiglu", swiglu)


def loss_kernel_counts_ignored_tokens():
    def loss(real, hidden, weight, labels, **options):
        return real(hidden, weight, labels.clamp(min=0), **options)

    wrap_operation("triton", "linear_cross_entropy", loss)


def delta_rule_forgets_the_state():
    def delta_rule(real, *args):
        saved = real(*args)
        if saved:
            _pairs, _log_decay, chunk_states, _updates = saved
            chunk_states.zero_()
        return saved

    wrap("trainready_kernels.delta_net.rule", "delta_rule", delta_rule)


def grouped_matmul_skips_an_expert():
    def change(module):
        real = module.OPS.matmul

        def matmul(x, weight, starts, out, **options):
            real(x, weight[:-1], starts[:-1], out, **options)

        module.OPS = dataclasses.replace(module.OPS, matmul=matmul)

    after_import("trainready_kernels.grouped_matmul", change)


def kernel_cannot_compile():
    wrap_operation("triton", "rope", raising(RuntimeError("ptxas does not know this GPU")))


def kernel_runs_out_of_memory():
    wrap_operation("triton", "rms_norm", raising(RuntimeError("HIP out of memory. Tried to allocate 2 MiB")))


def kernel_ruins_the_device():
    def ruin(real, *args):
        error = RuntimeError("an illegal memory access was encountered")
        sys.modules["torch"].ones = raising(error)
        raise error

    wrap_operation("triton", "rms_norm", ruin)


def wrong_gradient_in_the_model():
    def backward(real, gate, up, *rest):
        real(gate, up, *rest)
        up.mul_(0.7)

    wrap("trainready_kernels.reference_passes", "glu_backward", backward)


def optimizer_does_nothing():
    wrap("torch", "optim.AdamW.step", lambda real, *args, **options: None)


def optimizer_is_slow():
    def step(real, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 1e-4
        real(optimizer)

    wrap("torch", "optim.AdamW.step", step)


def bug_in_the_trainer():
    wrap("trainready_runtime.train.trainer", "Trainer.step", raising(KeyError("rank")))


def optimizer_writes_nan():
    def step(real, optimizer):
        optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))

    wrap("torch", "optim.AdamW.step", step)


def adapter_saved_wrongly():
    def save(real, tensors, path, **options):
        if "adapter_model" in str(path):
            tensors = {**tensors, max(tensors): tensors[max(tensors)] * 0}
        real(tensors, path, **options)

    wrap("safetensors.torch", "save_file", save)


def attention_gives_zeros():
    wrap("torch", "nn.functional.scaled_dot_product_attention", lambda real, *a, **k: real(*a, **k) * 0)


def bf16_raises():
    def matmul(real, a, b):
        if str(a.dtype) == "torch.bfloat16":
            raise RuntimeError("no bf16 product here")
        return real(a, b)

    wrap("torch", "Tensor.__matmul__", matmul)
    wrap("trainready_runtime.core.devices", "has_bf16", lambda real, device: True)


def four_bit_decodes_nan():
    def matmul(real, x, *args, **options):
        return real(x, *args, **options) * (float("nan") if x.shape[-2] == 1 else 1)

    wrap("bitsandbytes", "matmul_4bit", matmul)


def noisy_library():
    after_import("torch", lambda _: (print("from Python"), os.write(1, b"from a native library\n")))


def generation_forgets_the_prompt():
    wrap("trainready_runtime.backends.engine.generation", "_Decoder._read", lambda *_: None)


def no_network():
    def forbid(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            os.write(2, f"used the network: {arguments}\n".encode())
            os._exit(99)

    sys.addaudithook(forbid)


def broken(package):
    refuse_import(package, OSError(f"lib{package}.so: undefined symbol"))


def missing(package):
    refuse_import(package, ModuleNotFoundError(f"No module named {package!r}", name=package))


def refuse_import(package, error):
    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, fullname, path, target=None):
            return importlib.util.spec_from_loader(package, self) if fullname == package else None

        def exec_module(self, module):
            raise error

    sys.meta_path.insert(0, Finder())


def run_with(faults):
    for fault in faults:
        function, *arguments = fault.split(":")
        globals()[function](*arguments)
    sys.argv[1:] = ["verify"]
    runpy.run_module("trainready_runtime", run_name="__main__")


if __name__ == "__main__":
    run_with(sys.argv[1:])
