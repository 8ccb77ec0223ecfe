"""One export: the manager names each step, since llama.cpp, which it runs, has a part between them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress

from trainready_runtime.core import imports
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import ExportStep
from trainready_runtime.jobs.channel import Channel


def export(lines: Iterable[bytes], channel: Channel) -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would spend a compiler's time on the CPU
    imports.import_torch()
    with suppress(Failure):  # only a 4-bit checkpoint needs it
        imports.import_optional("bitsandbytes")
    imports.import_model_libraries()

    from trainready_runtime.export.steps import Exporter

    exporter = Exporter(channel)
    for line in lines:
        asked: ExportStep = json.loads(line)
        channel.send({"event": "answer", "value": getattr(exporter, asked["step"])(**asked["arguments"])})
