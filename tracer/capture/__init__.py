"""What an investigation found, as plain data."""
