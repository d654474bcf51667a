"""One suite for every registered kernel. GPUs run it at full size and CPUs scaled down."""
