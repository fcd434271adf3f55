"""Speed, as ratios measured side by side in one run. docs/speed.md gives the method."""
