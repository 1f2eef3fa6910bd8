"""Models that train in milliseconds, for `--model PATH/small_models.py:NAME`."""

from torch import nn


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        return x + self.drop(self.norm(self.conv(x)).relu())


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2)
        self.blocks = nn.Sequential(Block(8), Block(8), Block(8))
        self.head = nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def plain(num_classes):
    return Net(num_classes)


def with_dropout(num_classes):
    model = Net(num_classes)
    for block in model.blocks:
        block.drop.p = 0.2
    return model
