"""Kernels for sm_90a: H100, H200 and GH200."""
