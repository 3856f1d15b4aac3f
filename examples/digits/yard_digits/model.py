from torch import nn


def digit_net(channels: int = 16) -> nn.Module:
    """An nn.Sequential lists its layers, so it can be cut into pipeline stages as it is."""
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), nn.GELU()),
        nn.Sequential(nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1), nn.GELU(), nn.Flatten()),
        nn.Sequential(nn.Linear(32 * channels, 64), nn.LayerNorm(64), nn.GELU()),
        nn.Linear(64, 10),
    )
