"""Driver plug-ins: folders from which a recorder builds more GPU drivers, as docs/drivers.md describes."""
