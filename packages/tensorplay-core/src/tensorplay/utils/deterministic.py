"""Settings that apply while ``use_deterministic_algorithms`` is on."""

#: Whether ``empty``, its relatives and ``resize_`` set new elements to NaN or the largest integer.
fill_uninitialized_memory = True
