"""The confined processes that run the GPU stack for one device. They hold no key."""
