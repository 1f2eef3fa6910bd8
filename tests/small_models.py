"""Models that train in milliseconds, for `--model PATH/small_models.py:NAME`."""

from torch import nn


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.act, self.drop = nn.ReLU(), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.drop(self.act(self.norm(self.conv(x))))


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


def smooth(num_classes, dropout=0.0):
    """Over a long run, a ReLU turns some rounding error into a step in a gradient."""
    model = Net(num_classes)
    for block in model.blocks:
        block.act, block.drop.p = nn.SiLU(), dropout
    return model


def with_dropout(num_classes):
    return smooth(num_classes, 0.2)


class HeadFirst(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head, self.body = nn.Linear(8, num_classes), nn.Conv2d(3, 8, 3)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


def lazy(num_classes):
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.LazyLinear(num_classes))
