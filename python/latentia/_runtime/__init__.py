"""Start-up and step execution for a caller's forward function."""
