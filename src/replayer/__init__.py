"""Recordings, and the small loop that replays them."""
