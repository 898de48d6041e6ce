"""A Mali job-manager driver in plain C, whose register traffic has the shape of Arm's kbase."""
