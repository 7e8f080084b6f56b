"""The neural detectors. These modules need PyTorch and are imported only for training; their inputs need neither."""
