"""Hugging Face's Trainer, DDP and FSDP2 under `reproducible`."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from on_ranks import on_ranks, place
from support import threads
from torch import nn

import roundonce.distributed as rod
from roundonce.torch import fingerprint, reproducible

pytestmark = pytest.mark.slow

RECORDED = {
    "Trainer": "a0dc99c8084a1e0f7c189437e8bc241855c7875276daec9d3370a4853f925b5e",
    "3 ranks": "e594d55edbf9e82c034d59c759a16fab27f9c63b4d4d359abcb86b6f73a398f0",
}


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
def test_trainer_repeats(tmp_path):
    from transformers import Trainer, TrainingArguments

    example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/same_bits.py")))
    # The shuffle is Accelerate's, whose release is not pinned.
    settings = {"max_steps": 4, "learning_rate": 0.01, "train_sampling_strategy": "sequential"}
    for count in (1, 2):
        with torch.random.fork_rng(), threads(count), reproducible():
            model, _ = example.start("gpt2")
            rows = torch.cat([example.draw_batch(False)["input_ids"] for _ in range(3)])
            options = TrainingArguments(tmp_path, use_cpu=True, **settings)
            trainer = Trainer(model, options, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
            trainer.train()
        assert fingerprint(model) == RECORDED["Trainer"]


def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(1 + rank)
    for _ in range(4):
        ids = torch.randint(20, (40,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids), (ids + 1) % 20).backward()
        optimizer.step()


def new_model():
    torch.manual_seed(0)
    layers = nn.Embedding(20, 32), nn.LayerNorm(32), nn.Dropout(0.1), nn.Linear(32, 20)
    return nn.Sequential(*layers).bfloat16()


@on_ranks(3)
@pytest.mark.parametrize("bucket_cap_mb", [25, 1e-4])
def test_ddp_repeats_for_any_bucket_size(group, bucket_cap_mb):
    with reproducible():
        model = new_model()
        parallel = nn.parallel.DistributedDataParallel(
            model, process_group=group, bucket_cap_mb=bucket_cap_mb
        )
        parallel.register_comm_hook(group, rod.ddp_hook)
        train(parallel, place(group)[0])
    assert (found := fingerprint(model)) == RECORDED["3 ranks"], found


@on_ranks(3)
def test_fsdp_gives_ddps_bits(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    with reproducible():
        model = fully_shard(new_model(), mesh=DeviceMesh.from_group(group, "cpu"))
        rod.fsdp_hook(model)
        train(model, place(group)[0])
    whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
    assert (found := fingerprint(whole)) == RECORDED["3 ranks"], found
