"""The OpenAI-compatible server that `paddle-fusion serve` runs. It needs the `serve` extra."""
