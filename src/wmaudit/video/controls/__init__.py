"""Methods that steer a backbone along a path."""
