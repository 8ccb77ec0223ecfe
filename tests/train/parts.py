from trainready.env.runtime_wheel import runtime_hash
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Record
from trainready.resolve.plan import Candidate
from trainready.resolve.request import Request

EVIDENCE = Evidence(
    passed=True, device="cpu", os="linux", checks=(), switched_off={"triton": "it crashed"},
    command="trainready verify", created="", seconds=1,
)  # fmt: skip


def record_for(backend, archs=(), request=None, **more):
    candidate = Candidate(
        build=backend, backend=backend, torch="2.13.0", label=backend, runtime=None, index="", status="",
        on_default_index=False, targets=(), triton=None, requirements=(), pythons=(), download_bytes=0,
        **more,
    )  # fmt: skip
    return Record(
        created="", request=request or Request(), candidate=candidate, python="3.12", runtime=runtime_hash(),
        archs=archs, os="linux",
    )  # fmt: skip
