import lightning
import torch
from toy import ROWS, Net, loss_of


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, x):
        return loss_of(self.net, x)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, batch_size=2, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        steps = len(self.train_dataloader()) // (2 * 8)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, max_epochs=1, accumulate_grad_batches=8, limit_train_batches=80
)
trainer.fit(module := Module())
if trainer.is_global_zero:
    torch.save(module.state_dict(), "weights.pt")
