"""Choosing the next layout: the samplers, and the posteriors that guide ours."""
