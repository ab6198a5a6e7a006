"""What the formats are built from."""
