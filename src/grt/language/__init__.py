"""The text side of a language model: its files on the hub, its tokeniser and its chat template."""
