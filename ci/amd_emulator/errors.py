"""How a kernel can fail in the emulator."""


class EmulationError(Exception):
    pass


class KernelFault(EmulationError):
    """The kernel does what a GPU would not allow, or would get wrong."""


class Unsupported(EmulationError):
    """The kernel may be right, but needs something that the emulator lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the emulator does not know {what}; docs/dev/amd-emulator.md says how to add it")
