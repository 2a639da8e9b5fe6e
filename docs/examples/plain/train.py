"""An ordinary training loop. It knows nothing of tune."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=32)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

inputs = torch.randn(8192, 256)
data = torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1))
loader = torch.utils.data.DataLoader(data, args.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for epoch in range(args.epochs):
    for n, (x, y) in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(model(x), y)
        (loss / args.accumulate).backward()
        if n % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
    torch.save(model.state_dict(), "last.pt")
