"""Other ways to run a model, which replay is compared with."""
