"""Self-distillation in the manner of DINO, on views that come from one decode of each image.

python examples/multicrop.py PATH_TO_ANY_DATASET
"""

from __future__ import annotations

import argparse
import copy

import timm
import torch

import headrace

PROTOTYPES = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--model", default="resnet10t")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    source, views = headrace.open_dataset(arguments.path), headrace.get_multicrop_pipeline()
    loader = headrace.Loader(source, views, batch_size=16, shuffle=True, drop_last=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    student = timm.create_model(arguments.model, num_classes=PROTOTYPES).to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), 5e-4, weight_decay=0.04)
    centre = torch.zeros(PROTOTYPES, device=device)

    for epoch in range(arguments.epochs):
        loader.set_epoch(epoch)
        total = 0.0
        for crops, _ in loader:
            large, small = torch.cat(crops[:2]).to(device), torch.cat(crops[2:]).to(device)
            taught = teacher(large)
            targets = ((taught - centre) / 0.04).softmax(dim=1).chunk(2)
            guesses = (torch.cat([student(large), student(small)]) / 0.1).chunk(len(crops))
            losses = [
                torch.nn.functional.cross_entropy(guess, target)
                for t, target in enumerate(targets)
                for g, guess in enumerate(guesses)
                if g != t
            ]
            loss = torch.stack(losses).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            centre.lerp_(taught.mean(dim=0), 0.1)
            for slow, fast in zip(teacher.parameters(), student.parameters()):
                slow.lerp_(fast.detach(), 0.004)
            total += loss.item()
        print(f"Epoch {epoch + 1}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
