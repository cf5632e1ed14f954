"""A DataLoader over images, ragged tokens and strings, and a model that takes the batch."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import treetensor_cy as ttorch


class Captions(torch.utils.data.Dataset):
    """Made-up data: the label is set if the image is bright and the caption has a high token."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        bright, high = rng.integers(0, 2, 2)
        return {
            "image": (rng.random((3, 8, 8)) + bright).astype(np.float32),
            "text": {"tokens": rng.integers(0, 10, rng.integers(2, 12)) + 10 * high},
            "file": f"{index:04}.jpg",
            "label": float(bright and high),
        }


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.see, self.head = nn.Embedding(20, 8), nn.Linear(192, 8), nn.Linear(8, 1)

    def forward(self, image, text, **others):
        words = self.embed(text.tokens).mean(1)  # over each caption's own tokens, with no padding
        return self.head(self.see(image.flatten(1) - 1) + words).squeeze(1)


def collate(samples):
    return ttorch.collate(samples, ragged=[("text", "tokens")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    loader = DataLoader(Captions(), batch_size=32, shuffle=True, num_workers=2, collate_fn=collate)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(options.epochs):
        mistakes = []
        for batch in loader:
            logits = model(**batch)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, batch.label).backward()
            optimizer.step()
            mistakes += batch[(logits > 0) != batch.label].file
        print(f"epoch {epoch}: {len(mistakes)} mistakes", *mistakes[:3])


if __name__ == "__main__":
    main()
