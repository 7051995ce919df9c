"""Hub model families, their loading and their export."""
