"""Audits of agents that act through a world model."""
