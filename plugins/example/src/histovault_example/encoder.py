import torch
from torch import nn

# The optical densities of haematoxylin and eosin in red, green and blue (Ruifrok and Johnston 2001).
STAINS = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]]


class StainQuantiles(nn.Module):
    def __init__(self, request):
        super().__init__()
        self.register_buffer("unmixing", torch.linalg.pinv(torch.tensor(STAINS)))

    def forward(self, tiles):
        density = -tiles.float().clamp(min=1 / 255).log().flatten(2).mT
        amounts = density @ self.unmixing.float()
        shares = torch.linspace(0.05, 0.95, 8, device=tiles.device)
        return amounts.float().quantile(shares, dim=1).transpose(0, 1).flatten(1)
