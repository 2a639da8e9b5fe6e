import accelerate
import torch
from toy import ROWS, Net, loss_of

accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=8), Net()
held_out, loader = (torch.utils.data.DataLoader(ROWS, 2, shuffle=each) for each in (False, True))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader) // 8)
model, optimizer, schedule, held_out, loader = accelerator.prepare(
    model, optimizer, schedule, held_out, loader
)
for x in loader:
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model, x))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
assert len(next(iter(held_out))) == 2
torch.save(model.state_dict(), "weights.pt")
