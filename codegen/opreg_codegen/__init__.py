"""The command line, and the readers and writers of other formats."""
