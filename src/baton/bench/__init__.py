"""Measures any OpenAI-compatible server from the outside."""
