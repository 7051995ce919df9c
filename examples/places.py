"""Latitude and longitude from a place's name. Usage: python places.py [FOLDER with train.csv and dev.csv]"""

import sys

from burnish import Objective, Trainer, data, losses, nn

FEW = {"place": ["Reno NV", "Elko NV", "Waco TX"], "latitude": [39.5, 40.8, 31.5], "longitude": [-119.8, -115.8, -97.1]}
train, dev = (f"{sys.argv[1]}/{name}.csv" if sys.argv[1:] else FEW for name in ("train", "dev"))
vocabulary = data.train_vocabulary(train, "place", 1000)


def batches(source):
    rows = data.read(source, numbers=["latitude", "longitude"]).tokenize(vocabulary, "place")
    # The state comes last, and a mean over the whole of a long name would water it down.
    rows = rows.truncate(3, keep_end=True).map(lambda row: row | {"target": [row["latitude"], row["longitude"]]})
    return rows.shuffle().batch(256).add_loss_weights("target")


def loss(model, batch):
    predicted = model(batch["place"], batch["place_mask"])
    return losses.squared_error(predicted, batch["target"], weights=batch["target_weights"])


model = nn.Serial(nn.Embedding(vocabulary.size, 32), nn.Mean(), nn.Dense(2))
objective = Objective(loss, batches(train), optimizer={"learning_rate": 0.1})
trainer = Trainer(model, objective, {"train.steps": 1000}, out="runs/places", eval=batches(dev), overwrite=True)
trainer.run()
print(f"dev squared error: {trainer.evaluate()['loss']:.2f}")
