"""Helpers that are independent of defences and attacks."""
