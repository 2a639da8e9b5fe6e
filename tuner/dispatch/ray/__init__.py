"""The cluster: starting or joining Ray, and reserving a gang, one trial's devices, on it."""
