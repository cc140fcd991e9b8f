"""SmolVLM's VisionTower reimplemented as a PyTorch module, for the PyTorch and OpenVINO baselines."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from tools.benchmarks.matrix_units.tower_weights import Tower


class Layer(nn.Module):
    def __init__(self, tower: Tower) -> None:
        super().__init__()
        hidden, wide = tower.config["hidden_size"], tower.config["intermediate_size"]
        self.heads, self.tokens = tower.config["num_attention_heads"], tower.side**2
        self.norm1, self.norm2 = (nn.LayerNorm(hidden, tower.config["layer_norm_eps"]) for _ in range(2))
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.gelu, self.down = nn.Linear(hidden, wide), nn.GELU("tanh"), nn.Linear(wide, hidden)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (part.reshape(1, self.tokens, self.heads, -1).transpose(1, 2) for part in parts)
        x = x + self.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(1, self.tokens, -1))
        return x + self.down(self.gelu(self.up(self.norm2(x))))


class Encoder(nn.Module):
    def __init__(self, tower: Tower) -> None:
        super().__init__()
        weights, hidden = tower.weights(), tower.config["hidden_size"]
        self.side, self.patch, self.merge = tower.side, tower.config["patch_size"], tower.merge
        with torch.device("meta"):
            self.embed = nn.Linear(3 * self.patch**2, hidden)
            self.positions = nn.Embedding(self.side**2, hidden)
            self.layers = nn.Sequential(*(Layer(tower) for _ in range(tower.config["num_hidden_layers"])))
            self.norm = nn.LayerNorm(hidden, tower.config["layer_norm_eps"])
            self.connector = nn.Linear(hidden * self.merge**2, len(weights["connector.weight"]), bias=False)
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        side, patch, merge = self.side, self.patch, self.merge
        patches = pixels.reshape(3, side, patch, side, patch).permute(1, 3, 0, 2, 4).reshape(1, side**2, -1)
        x = self.norm(self.layers(self.embed(patches) + self.positions.weight))
        x = x.reshape(side // merge, merge, side // merge, -1).transpose(1, 2)
        return self.connector(x.reshape((side // merge) ** 2, -1))
