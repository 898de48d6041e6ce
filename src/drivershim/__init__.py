"""The recorder's half of the tunnel, which lets its GPU driver drive the GPU of a remote device.

The `rewriter` makes the driver's register reads symbolic. The other modules defer and predict its accesses,
keep memory in step with the device, and collect the actions that become the recording. "The paper" in this
package is "Safe and Practical GPU Computation in TrustZone".
"""
