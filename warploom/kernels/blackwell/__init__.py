"""Kernels for sm_100a and sm_103a: B200, GB200, B300 and GB300."""
