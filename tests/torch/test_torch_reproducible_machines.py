"""Under `reproducible` a machine whose own steps are not IEEE 754's is refused."""

import pytest
import torch
from support import run_python

import roundonce as ro
from roundonce.torch import paused, reproducible


def test_a_thread_that_flushes_subnormals_is_refused():
    x = torch.tensor([1e-40])
    with reproducible():
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        try:
            for call in (
                x.double,
                x.ceil,
                x.item,
                x.sum,
                x.argmax,
                lambda: x + x,
                lambda: x.mul_(2),
                lambda: x > 0,
            ):
                with pytest.raises(ro.UnsupportedError, match=r"set_flush_denormal\(False\)"):
                    call()
            moved = x.clone()
        finally:
            torch.set_flush_denormal(False)
        assert (x + x).item() == 2 * moved.item() > 0


@pytest.mark.slow
def test_workers_that_still_flush_and_a_device_with_no_back_end_are_refused():
    program = """
        import pytest, torch, torch._lazy.ts_backend, roundonce as ro, roundonce.torch
        torch._lazy.ts_backend.init()
        there = torch.ones(3).to("lazy")
        x = torch.ones(2**17, dtype=torch.int32).view(torch.float32)
        with roundonce.torch.reproducible():
            for call in there.floor, there.sum, lambda: there + there, lambda: torch.cat([there, there]):
                with pytest.raises(ro.UnsupportedError, match="no back end for lazy devices"):
                    call()
            assert there.cpu().tolist() == [1, 1, 1]

        torch.set_flush_denormal(True)
        torch.set_num_threads(2)
        x + x
        torch.set_flush_denormal(False)
        if not (x + x).view(torch.int32).all():
            with roundonce.torch.reproducible():
                with pytest.raises(ro.UnsupportedError, match="PyTorch's threads flush"):
                    x + x
                torch.set_num_threads(1)
                assert (x + x).view(torch.int32).eq(2).all()
            print("refused")
    """
    if run_python(program) != "refused":
        pytest.skip("this platform's threads do not inherit the mode")


def test_torchvision_alone_is_told_of_one_processor(monkeypatch):
    def asked_by(module):
        return eval("torch.backends.cpu.get_cpu_capability()", {"__name__": module, "torch": torch})

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    resizing = "torchvision.transforms.v2.functional._geometry"
    with reproducible():
        assert (asked_by(resizing), asked_by("a_loader_of_kernels")) == ("AVX2", "DEFAULT")
        with paused():
            assert asked_by(resizing) == "DEFAULT"
    assert asked_by(resizing) == "DEFAULT"
