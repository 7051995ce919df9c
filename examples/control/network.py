from burnish import nn


def wide():
    """Called once for the actor and once for the critic. Burnish adds their heads."""
    return nn.Serial(nn.Dense(128), nn.LayerNorm(), nn.Activation("relu"), nn.Dense(128), nn.Activation("tanh"))
