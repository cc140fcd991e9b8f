"""`generate` of PaddleX's and PaddleFormers' models, on the engine."""
