"""Train a small bfloat16 model on several ranks, with gradients that are averaged exactly.

torchrun --nproc-per-node 2 examples/torchrun_training.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import roundonce as ro
import roundonce.distributed as rod

WORDS, BATCH, STEPS = 50, 101, 31


def main() -> None:
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # so every rank draws the same batches, and takes its own part of each
    layers = nn.Sequential(nn.Embedding(WORDS, 32), nn.Linear(32, WORDS)).to(device, torch.bfloat16)
    model = DistributedDataParallel(layers)
    model.register_comm_hook(None, rod.ddp_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step in range(STEPS):
        words = torch.randint(WORDS, (BATCH,)).tensor_split(size)[rank].to(device)
        losses = nn.functional.cross_entropy(model(words), (words + 1) % WORDS, reduction="none")
        optimizer.zero_grad()
        (losses.sum() * size / BATCH).backward()  # the parts may be uneven
        optimizer.step()
        loss = rod.mean(losses.detach())  # over the whole batch; every rank must call it
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    grad = torch.randn(5000, 32).to(device, torch.bfloat16)
    ids = torch.randint(WORDS, (5000,)).to(device)
    table = rod.embedding_grad(grad.tensor_split(size)[rank], ids.tensor_split(size)[rank], WORDS)
    if rank == 0:
        is_same = torch.equal(table, ro.embedding_grad(grad, ids, WORDS))
        print(f"embedding_grad of a split batch has the same bits as one process: {is_same}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
