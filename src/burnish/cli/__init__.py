"""The `burnish` command: the only code that prints or exits."""
