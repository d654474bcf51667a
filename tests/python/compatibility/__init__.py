"""Programs and files from earlier releases keep working."""
