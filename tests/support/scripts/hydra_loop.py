import os

import hydra
import torch
from toy import ROWS, Net, loss_of


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    assert "RANK" not in os.environ, "it has no launcher"
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in ROWS.split(config.data.total_batch_size):
        parts = batch.split(config.data.batch_size)
        for x in parts:
            (loss_of(model, x) / len(parts)).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(model.state_dict(), "weights.pt")


main()
