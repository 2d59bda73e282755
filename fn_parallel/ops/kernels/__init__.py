"""Triton kernels. Imported on first use, since a CPU build of torch comes without Triton."""
