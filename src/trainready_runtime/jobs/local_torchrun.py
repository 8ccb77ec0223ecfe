"""Runs torchrun for one machine, with every port on loopback. It takes torchrun's arguments."""

from __future__ import annotations

import os
import socket
import sys

from torch import distributed
from torch.distributed import run

LOOPBACK = "127.0.0.1"


def main() -> None:
    # gloo and NCCL would listen on the address of the host's name, or on its first real interface.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    # A TCPStore listens on all interfaces whatever address it is given, unless it is handed a socket.
    # torchrun's own store is multi-tenant too, so it shares this one's server.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    run.main([f"--master-addr={LOOPBACK}", f"--master-port={store.port}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
