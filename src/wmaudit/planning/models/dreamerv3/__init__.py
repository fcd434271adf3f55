"""DreamerV3 (Hafner et al.), as the official code and three PyTorch ports save it."""
