"""Ways into Latentia from other libraries. Import the one you need."""
