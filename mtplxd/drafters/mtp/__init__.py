"""Multi-token-prediction (MTP) heads: those that publishers ship, and those of `train-head`."""
