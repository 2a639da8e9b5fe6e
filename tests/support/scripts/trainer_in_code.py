import torch
import transformers
from toy import ROWS, Net, loss_of


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return {"loss": loss_of(self.net, x)}


args = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=8, num_train_epochs=1
)
args.learning_rate = 0.005 * args.per_device_train_batch_size
transformers.Trainer(model := Model(), args, train_dataset=[{"x": x} for x in ROWS]).train()
torch.save(model.state_dict(), "weights.pt")
