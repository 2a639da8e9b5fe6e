"""Checks of the installation, the devices, a study's folder and a cluster."""
