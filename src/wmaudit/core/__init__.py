"""What every kind of audit shares: spec, seeds, store, statistics, device and errors."""
