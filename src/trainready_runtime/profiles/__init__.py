"""A small real workload for each profile. Only torch, NumPy and psutil are sure to be installed."""
