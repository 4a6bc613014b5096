from lightning import Trainer
from torch import nn

from cl_replay import Concurrent
from cl_replay.data import TaskStream
from cl_replay.replay import Recipe
from cl_replay.training import OwnModel, StreamProgress

model = nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
loss = nn.CrossEntropyLoss(label_smoothing=0.1)
module = OwnModel(model, loss, replay=Concurrent(), learning=Recipe(epochs=5, batch_size=32))
trainer = Trainer(max_epochs=-1, devices=1, callbacks=[StreamProgress()])
trainer.fit(module, datamodule=TaskStream("digits", scenario="class"))
print(module.metrics())
