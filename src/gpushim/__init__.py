"""The tunnel's messages, and the half of the tunnel that runs in the device's TEE.

The tunnel carries a GPU driver's register accesses and memory from the recorder, where the driver runs, to
the device's GPU. The recorder's half is `drivershim`.
"""
