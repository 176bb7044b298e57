"""Mathematics and plumbing that the architectures share."""
