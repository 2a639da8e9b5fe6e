import argparse
import os

import torch
from torch.utils.data import DataLoader, DistributedSampler
from toy import ROWS, Net, loss_of

parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=8)
parser.add_argument("--eval-batch-size", type=int, default=2)
parser.add_argument("--accum", type=int, default=8)
args = parser.parse_args()
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for n, x in enumerate(DataLoader(ROWS, args.batch_size, sampler=DistributedSampler(ROWS)), 1):
    (loss_of(model, x) / args.accum).backward()
    if n % args.accum == 0:
        optimizer.step()
        optimizer.zero_grad()
if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), "weights.pt")
torch.distributed.barrier()
os._exit(0)  # gloo may abort as Python shuts down
