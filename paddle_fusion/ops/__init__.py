"""One file per operator family: signature, meaning and validation."""
