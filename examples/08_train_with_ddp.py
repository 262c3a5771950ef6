"""Train a small head on two processes with DistributedDataParallel.

    python examples/08_train_with_ddp.py        # starts torchrun with two processes, on loopback
    torchrun --nproc-per-node 4 examples/08_train_with_ddp.py

The ops need nothing special. The processes of one machine share its kernel cache: an entry is written whole
and then renamed, so they may compile at the same time, and the next run compiles nothing.
"""

import os
import socket

import torch
import torch.distributed as dist

# Imported later, by the optimizer, this keeps the process group alive, whose threads can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from roicomp.torch import RoIAlign, SpatialSoftArgmax

SIZE, BOX, STEPS = 32, 16, 40


class SpotFinder(nn.Module):
    """Finds the bright spot in each box, as (x, y) from -1 to 1."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 8, 3, padding=1)
        self.pool = RoIAlign(8, spatial_scale=1.0, sampling_ratio=2, aligned=True)
        self.heatmap = nn.Conv2d(8, 1, 1)
        self.locate = SpatialSoftArgmax()

    def forward(self, images, boxes):
        return self.locate(self.heatmap(self.pool(self.features(images), boxes)))[:, 0]


def make_batch(count=16):
    """Noisy images with one spot each, a box around each spot, and the spot's place in its box."""
    corner = torch.rand(count, 2) * (SIZE - BOX)
    place = torch.rand(count, 2) * 1.4 - 0.7
    spot = corner + BOX / 2 + place * (BOX / 2 - 1)  # -1 and 1 are the centres of the outer bins
    dx, dy = (torch.arange(SIZE) + 0.5 - spot[:, :, None]).unbind(1)
    images = 3 * torch.exp(-(dx[:, None, :] ** 2 + dy[:, :, None] ** 2) / 6)
    boxes = torch.cat([torch.arange(count)[:, None], corner, corner + BOX], 1)
    return (images + 0.1 * torch.randn_like(images))[:, None], boxes, place


def train():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # each process has its own data
    model = DistributedDataParallel(SpotFinder())
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    losses = []
    for _ in range(STEPS):
        images, boxes, places = make_batch()
        loss = nn.functional.mse_loss(model(images, boxes), places)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    everyone = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, weights)
    assert all(torch.equal(weights, other) for other in everyone) and losses[-1] < losses[0] / 5
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, temperature {model.module.locate.temperature:.2f}")
        print(f"{len(everyone)} processes hold the same weights")
    dist.destroy_process_group()


def launch():
    from torch.distributed.run import main as torchrun

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun(["--nproc-per-node=2", *rendezvous, __file__])


if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        launch()
