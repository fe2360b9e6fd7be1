"""For `accelerate launch`. Rank 1 takes the root of a negative number in step 3."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
for step in range(1, 7):
    shift = -100 if (accelerator.process_index, step) == (1, 3) else 1
    accelerator.backward(torch.sqrt(model(torch.randn(8, 4)).square() + shift).mean())
    optimizer.step()
    optimizer.zero_grad()
