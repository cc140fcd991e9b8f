"""OpenAI's chat protocol over one engine: what `paddle-fusion serve` runs. It needs the extra `serve`."""
