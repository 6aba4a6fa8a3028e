"""The mathematics: flow, diffusion and guidance, on plain tensors."""
