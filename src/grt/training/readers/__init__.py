"""Turns arrays, tables, texts and folders of images into a step's examples, a block at a time.

Each reader goes over its source twice: first to count the examples and to see the classes, and then to yield
them. A sealed set's key depends on its count, so nothing can be sealed before the first pass has ended.
"""
