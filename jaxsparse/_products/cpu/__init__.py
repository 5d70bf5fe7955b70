"""Products with any pattern on a CPU. Only `backend` may be imported where Numba is missing."""
