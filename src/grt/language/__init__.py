"""Downloads a language model's files, and runs its tokeniser and its chat template."""
