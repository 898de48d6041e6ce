"""Defines how recording and loading report their progress to whoever started them."""


class ProgressListener:
    """A receiver of progress reports. This base class ignores them, and the command line shows them."""

    def stage(self, text: str) -> None:
        """Receives a few words on the work that is starting, such as "loading the weights"."""

    def recorded(self, done: int, total: int) -> None:
        """Receives the number of submissions that have been recorded so far, and their total."""
        self.stage(f"recording: {done} of {total} submissions")

    def loaded(self, done: int, total: int) -> None:
        """Receives the bytes of weights that have gone to the TEE so far, and their total."""


SILENT = ProgressListener()
