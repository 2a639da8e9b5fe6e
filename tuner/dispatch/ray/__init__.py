"""The cluster: starting or joining Ray, and reserving gangs of devices on it."""
