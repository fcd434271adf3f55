"""Audits of trajectory-controlled video models."""
