"""One module for each command. The signature of its function defines the options."""
