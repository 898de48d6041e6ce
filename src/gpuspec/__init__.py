"""The hardware manual as code: registers, page tables, job and shader encodings, and SKUs."""
