"""The benchmarks behind ``latentia bench``. docs/benchmarks.md gives the method."""
