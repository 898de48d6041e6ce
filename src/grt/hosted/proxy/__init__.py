"""Implements `grt proxy`, which offers a hosted model to its user's own programs by OpenAI's API."""
