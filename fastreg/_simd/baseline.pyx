"""The kernels for any CPU: SSE2, NEON or plain doubles."""

include "kernels.pxi"
