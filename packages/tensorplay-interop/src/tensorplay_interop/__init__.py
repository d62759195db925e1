"""Exact tensor exchange between frameworks."""
