"""A simulated Mali job-manager GPU: registers, MMU, job slots and a compute engine, in virtual time."""
